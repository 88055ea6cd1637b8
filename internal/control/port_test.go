package control

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/vmregistry"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/xdsclient"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

const (
	webID = "spiffe://cluster.local/ns/shop/sa/web"
	dbID  = "spiffe://cluster.local/ns/shop/sa/db"
	group = `{apiVersion: networking.istio.io/v1, kind: WorkloadGroup, metadata: {namespace: shop, name: db},
  spec: {metadata: {labels: {app: db}}, template: {serviceAccount: db, ports: {sql: 5432}}}}`
)

var (
	nodeProxy = authn.Caller{Namespace: "istio-system", ServiceAccount: "ztunnel", Pod: "p", Node: "n1"}
	dbVM      = authn.Caller{Namespace: "shop", ServiceAccount: "db"}
)

// control is a replica in manifest mode, on loopback.
type control struct {
	*TLSPort
	t       *testing.T
	address string
	resign  func()
}

func options(t *testing.T, state string) Options {
	manifests := setup.WriteFiles(t, t.TempDir(), map[string][]byte{"group.yaml": []byte(group)})
	return Options{Cluster: kube.Config{Manifests: manifests, StateDir: state}, Log: slog.New(slog.NewTextHandler(t.Output(), nil))}
}

func newPort(o Options) (*TLSPort, error) {
	runsOn := func(node, _, account string) bool { return node == "n1" && account == "web" }
	return NewTLSPort(o, expect.Must(kube.New(o.Cluster)), runsOn, nil)
}

func start(t *testing.T, o Options) *control {
	c := launch(t, o)
	expect.Eventually(t, "control", c.Ready)
	return c
}

// launch starts a replica as the leader, and does not wait for it.
func launch(t *testing.T, o Options) *control {
	lis := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	c := &control{TLSPort: expect.Must(newPort(o)), t: t, address: lis.Addr().String()}
	setup.Start(t, c.cluster.Run)
	expect.NoError(t, c.cluster.WaitForSync(t.Context()))
	c.XDS().MarkSynced()
	c.resign = setup.Start(t, c.Lead)
	setup.Start(t, func(ctx context.Context) error { return c.Run(ctx, lis) })
	return c
}

// conn has the roots as they are now, like a root file that is never updated.
func (c *control) conn(caller authn.Caller, tokenTTL time.Duration) controlconn.Options {
	return controlconn.Options{
		Address: c.address, AltHostname: "istiod.istio-system.svc", ClusterID: "Kubernetes",
		RootCA: string(expect.Must(os.ReadFile(filepath.Join(c.options.Cluster.StateDir, ca.RootsFile)))),
		Token:  expect.Must(authn.MintToken(c.options.Cluster.StateDir, caller, tokenTTL)),
	}
}

type proxy struct {
	*identity.Store
	stop func()
}

func (c *control) join(o identity.Options, namespace string, metadata map[string]any) proxy {
	store := expect.Must(identity.New(o))
	o.CA.Enrolled = store.Enrolled
	xds := expect.Must(xdsclient.New(xdsclient.Options{
		Conn: o.CA, PodName: "p", PodNamespace: namespace, InstanceIP: "192.0.2.7", Metadata: metadata, Trust: store, Log: o.Log,
	}, mesh.NewStore()))
	stopStore, stopXDS := setup.Start(c.t, store.Run), setup.Start(c.t, xds.Run)
	return proxy{store, func() { stopXDS(); stopStore() }}
}

func (p proxy) hold(t *testing.T, id string) *identity.Certificate {
	t.Helper()
	p.Hold(id)
	expect.Eventually(t, "a certificate", func() bool { return p.Lookup(id) != nil })
	return p.Lookup(id)
}

func (p proxy) refused(t *testing.T, id, reason string) {
	t.Helper()
	defer p.Hold(id)()
	expect.Eventually(t, "a refusal with "+reason, func() bool {
		return slices.ContainsFunc(p.Dump(), func(s dump.Identity) bool { return s.Identity == id && strings.Contains(s.State, reason) })
	})
}

func TestCallersAreAuthenticatedOverTLS(t *testing.T) {
	t.Parallel()
	c := start(t, options(t, t.TempDir()))
	good := c.join(identity.Options{CA: c.conn(nodeProxy, time.Hour), Shared: true}, "istio-system", nil)
	good.hold(t, webID)
	good.refused(t, dbID, "no pod of that account is on node n1")

	for reason, edit := range map[string]func(*controlconn.Options){
		"token: none sent":  func(o *controlconn.Options) { o.Token = "" },
		"expired":           func(o *controlconn.Options) { *o = c.conn(nodeProxy, -time.Hour) },
		"from cluster":      func(o *controlconn.Options) { o.ClusterID = "other" },
		"unknown authority": func(o *controlconn.Options) { o.RootCA = string(certificates.NewRoot("other").RootPEM()) },
	} {
		conn := c.conn(nodeProxy, time.Hour)
		edit(&conn)
		c.join(identity.Options{CA: conn, Shared: true}, "istio-system", nil).refused(t, webID, reason)
	}
	expect.Eventually(t, "only the good proxy on xDS", func() bool { return len(c.XDS().Proxies()) == 1 })
}

func TestOnlyAVMRenewsWithItsCertificateAlone(t *testing.T) {
	t.Parallel()
	const entry = `{apiVersion: networking.istio.io/v1, kind: WorkloadEntry, metadata: {namespace: shop, name: old},
  spec: {address: 192.0.2.8, serviceAccount: old}}`
	o := options(t, t.TempDir())
	manifests := setup.WriteFiles(t, t.TempDir(), map[string][]byte{"vms.yaml": []byte(group + "\n---\n" + entry)})
	o.Cluster.Manifests = manifests
	c := start(t, o)
	for account, refusal := range map[string]string{"db": "", "old": "", "web": "only a VM may renew"} {
		id := c.id("shop", account)
		conn := c.conn(authn.Caller{Namespace: "shop", ServiceAccount: account}, time.Hour)
		cert := c.join(identity.Options{CA: conn}, "shop", nil).hold(t, id)
		conn.Token, conn.Enrolled = "", func() (*tls.Certificate, []*x509.Certificate) { return cert.TLS, cert.RootCerts }
		if renewing := c.join(identity.Options{CA: conn}, "shop", nil); refusal == "" {
			renewing.hold(t, id)
		} else {
			renewing.refused(t, id, refusal)
		}
	}
}

func TestPluggedInCAIsUsedOrStopsTheStart(t *testing.T) {
	t.Parallel()
	issuer := certificates.NewRoot("corporate").Intermediate("mesh")
	o := options(t, t.TempDir())
	o.CACerts = setup.WriteFiles(t, t.TempDir(), issuer.Files())
	c := start(t, o)
	cert := c.join(identity.Options{CA: c.conn(dbVM, time.Hour)}, "shop", nil).hold(t, dbID)
	if len(cert.TLS.Certificate) != 2 || !cert.RootCerts[0].Equal(issuer.Roots()[0]) {
		t.Errorf("got %d certificates under %v", len(cert.TLS.Certificate), cert.RootCerts[0].Subject)
	}
	if files, _ := ca.StateDir(o.Cluster.StateDir).Load(); files != nil {
		t.Error("a root was made as well")
	}
	setup.WriteFiles(t, o.CACerts, map[string][]byte{ca.KeyFile: certificates.NewRoot("other").KeyPEM()})
	_, err := newPort(o)
	expect.Error(t, err, "does not match")
}

func TestRotationReachesTheProxiesOfEveryReplica(t *testing.T) {
	t.Parallel()
	state := t.TempDir()
	first, second := start(t, options(t, state)), start(t, options(t, state))
	node := first.join(identity.Options{CA: first.conn(nodeProxy, time.Hour), Shared: true}, "istio-system", nil)
	vm := second.join(identity.Options{CA: second.conn(dbVM, time.Hour), OutputDir: t.TempDir()}, "shop", nil)
	old := node.hold(t, webID)
	vm.hold(t, dbID)
	expect.Eventually(t, "both streams", func() bool { return len(first.XDS().Proxies())+len(second.XDS().Proxies()) == 2 })

	verify := func(p proxy, own, peer *identity.Certificate) error {
		_, err := p.VerifyClient(own, []*x509.Certificate{peer.TLS.Leaf})
		return err
	}
	stop := setup.Start(t, func(ctx context.Context) error {
		for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			web, db := node.Lookup(webID), vm.Lookup(dbID)
			if web != node.Lookup(webID) {
				continue // not a pair from one moment
			}
			if err := verify(node, web, db); err != nil {
				return err
			}
			if err := verify(vm, db, web); err != nil {
				return err
			}
		}
		return nil
	})
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	expect.NoError(t, (&ca.Rotation{Store: ca.StateDir(state), Progress: func(ca.Step, []string) {}}).Run(ctx))
	stop()
	expect.Error(t, verify(node, node.Lookup(webID), old), "unknown authority")
	expect.Error(t, verify(vm, vm.Lookup(dbID), old), "unknown authority")
	expect.Eventually(t, "the reports to go", func() bool { return len(expect.Must(ca.StateDir(state).Reports(ctx))) == 0 })
}

func TestVMRegistersAndOutlivesItsToken(t *testing.T) {
	t.Parallel()
	c := start(t, options(t, t.TempDir()))
	metadata := map[string]any{"AUTO_REGISTER_GROUP": "db"}
	o := identity.Options{CA: c.conn(dbVM, time.Hour), OutputDir: t.TempDir(), TTL: 10 * time.Minute}
	vm := c.join(o, "shop", metadata)
	first := vm.hold(t, dbID)
	if mode := expect.Must(os.Stat(filepath.Join(o.OutputDir, identity.SavedFile))).Mode(); mode != 0o600 {
		t.Errorf("the saved key has mode %v", mode)
	}
	state := func(want string) func() bool {
		return func() bool {
			entry, err := kube.Get(t.Context(), c.cluster, resource.WorkloadEntries, "shop", "db-192.0.2.7")
			switch {
			case err != nil:
				return want == "absent"
			case entry.Spec.GetAddress() != "192.0.2.7" || entry.Labels["app"] != "db" || entry.Spec.GetPorts()["sql"] != 5432:
				t.Fatalf("the entry is %v with labels %v", entry.Spec, entry.Labels)
			case entry.Annotations["istio.io/disconnectedAt"] != "":
				return want == "disconnected"
			}
			return want == "connected"
		}
	}
	expect.Eventually(t, "registration", state("connected"))
	vm.stop()
	expect.Eventually(t, "the disconnection", state("disconnected"))

	var skew atomic.Int64
	o.CA, o.TTL = c.conn(dbVM, -time.Hour), time.Hour
	o.Now = func() time.Time { return time.Now().Add(time.Duration(skew.Load())) }
	vm = c.join(o, "shop", metadata)
	if !vm.hold(t, dbID).TLS.Leaf.Equal(first.TLS.Leaf) {
		t.Error("the restarted proxy does not use the saved certificate")
	}
	skew.Store(int64(9 * time.Minute))
	expect.Eventually(t, "the reconnection", state("connected"))
	expect.Eventually(t, "a renewal without a token", func() bool {
		cert := vm.Lookup(dbID)
		return cert != nil && cert.TLS.Leaf.NotAfter.After(first.TLS.Leaf.NotAfter)
	})

	vm.stop()
	expect.Eventually(t, "removal after the grace", func() bool {
		return c.vms.Sweep(t.Context(), time.Now().Add(vmregistry.Grace+time.Second)) == nil && state("absent")()
	})
}

// logBuffer collects a log that several goroutines write.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.text.String(), text)
}

func TestVMCannotJoinAnotherAccountsGroup(t *testing.T) {
	t.Parallel()
	c := start(t, options(t, t.TempDir()))
	for name, reason := range map[string]string{"db": "is for service account db, not web", "missing": "does not exist"} {
		var log logBuffer
		conn := c.conn(authn.Caller{Namespace: "shop", ServiceAccount: "web"}, time.Hour)
		c.join(identity.Options{CA: conn, Log: slog.New(slog.NewTextHandler(&log, nil))}, "shop", map[string]any{"AUTO_REGISTER_GROUP": name})
		expect.Eventually(t, reason, func() bool { return log.has(reason) })
		if log.has(conn.Token) {
			t.Error("the token is in the log")
		}
	}
	if entries := expect.Must(kube.List(t.Context(), c.cluster, resource.WorkloadEntries, resource.Filter{})); len(entries) > 0 {
		t.Errorf("%s was registered", entries[0].Name)
	}
}
