package vmregistry

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

const manifests = `
- {apiVersion: networking.istio.io/v1, kind: WorkloadGroup, metadata: {namespace: shop, name: db}, spec: {template: {serviceAccount: db}}}
- {apiVersion: networking.istio.io/v1, kind: WorkloadGroup, metadata: {namespace: shop, name: web}, spec: {template: {serviceAccount: web}}}
- {apiVersion: networking.istio.io/v1, kind: WorkloadEntry, metadata: {namespace: shop, name: old}, spec: {address: 192.0.2.9, serviceAccount: db}}
`

func running(t *testing.T) *Registry {
	dir := setup.WriteFiles(t, t.TempDir(), map[string][]byte{"vms.yaml": []byte(manifests)})
	c := expect.Must(kube.New(kube.Config{Manifests: dir, StateDir: t.TempDir()}))
	r := New(c, slog.New(slog.NewTextHandler(t.Output(), nil)))
	setup.Start(t, c.Run)
	expect.NoError(t, c.WaitForSync(t.Context()))
	setup.Start(t, r.Run)
	return r
}

func vm(group, ip, network string) xdsserver.Proxy {
	return xdsserver.Proxy{
		Caller: authn.Caller{Namespace: "shop", ServiceAccount: group},
		Group:  group, IP: netip.MustParseAddr(ip), Network: network, Connected: time.Now(),
	}
}

// awaitEntries sweeps as if it were skew later, until just these entries are registered.
func awaitEntries(t *testing.T, r *Registry, skew time.Duration, want ...string) {
	t.Helper()
	expect.Eventually(t, "the entries "+strings.Join(want, " "), func() bool {
		expect.NoError(t, r.Sweep(t.Context(), time.Now().Add(skew)))
		var names []string
		for _, e := range r.entries.List() {
			names = append(names, e.Name)
		}
		slices.Sort(names)
		return slices.Equal(names, want)
	})
}

func TestAnAddressStaysWithTheAccountThatHasIt(t *testing.T) {
	r := running(t)
	first, leave := context.WithCancel(t.Context())
	defer leave()
	expect.NoError(t, r.Admit(first, vm("db", "192.0.2.7", "east")))
	awaitEntries(t, r, 0, "db-192.0.2.7-east")

	expect.Error(t, r.Admit(t.Context(), vm("web", "192.0.2.7", "east")), "belongs to WorkloadEntry shop/db-192.0.2.7-east")
	expect.Error(t, r.Admit(t.Context(), vm("web", "192.0.2.7", "")), "belongs to")
	expect.Error(t, r.Admit(t.Context(), vm("web", "192.0.2.9", "")), "belongs to WorkloadEntry shop/old")
	expect.NoError(t, r.Admit(first, vm("web", "192.0.2.7", "west")))
	expect.NoError(t, r.Admit(first, vm("db", "192.0.2.9", "")))
	awaitEntries(t, r, 0, "db-192.0.2.7-east", "db-192.0.2.9", "web-192.0.2.7-west")

	leave()
	awaitEntries(t, r, 2*Grace)
	expect.NoError(t, r.Admit(t.Context(), vm("web", "192.0.2.7", "east")))
}

func TestTheSweepRemovesARivalThatAnotherReplicaAdmitted(t *testing.T) {
	r := running(t)
	for _, p := range []xdsserver.Proxy{vm("db", "192.0.2.7", ""), vm("web", "192.0.2.7", ""), vm("web", "192.0.2.9", "")} {
		expect.Must(kube.Create(t.Context(), r.cluster, resource.WorkloadEntries, newEntry(expect.Must(r.groupOf(p)), p, expect.Must(entryName(p)))))
	}
	expect.Eventually(t, "the cache", func() bool { return len(r.entries.List()) == 3 })
	expect.NoError(t, r.Admit(t.Context(), vm("db", "192.0.2.7", "")))
	awaitEntries(t, r, 0, "db-192.0.2.7")
}

func TestAVMStaysRegisteredWhenASecondWithItsAddressLeaves(t *testing.T) {
	r := running(t)
	awaitConnection := func(p xdsserver.Proxy) {
		t.Helper()
		expect.Eventually(t, "the entry to follow the connection", func() bool {
			e, ok := r.entries.Get("shop", "db-192.0.2.7")
			return ok && timeOf(e, connectedAt).Equal(p.Connected) && timeOf(e, disconnectedAt).IsZero()
		})
	}
	first := vm("db", "192.0.2.7", "")
	expect.NoError(t, r.Admit(t.Context(), first))
	awaitConnection(first)

	ctx, leave := context.WithCancel(t.Context())
	second := vm("db", "192.0.2.7", "")
	expect.NoError(t, r.Admit(ctx, second))
	awaitConnection(second)
	leave()
	awaitConnection(first)
}
