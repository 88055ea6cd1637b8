package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/control/vmregistry"
	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// TLSPort is what a replica serves to proxies: the CA and the xDS server, behind one listener and one authenticator.
type TLSPort struct {
	options   Options
	cluster   *kube.Client
	store     ca.Store
	selfMade  bool
	signer    *kubeca.Signer
	authority *ca.Authority
	serving   *ca.Serving
	vms       *vmregistry.Registry
	xds       *xdsserver.Server
	grpc      *grpc.Server
	reporter  *reporter

	roots        atomic.Value // PEM, as []byte
	rootsChanged pace.Signal
	rootLost     atomic.Bool
}

// NewTLSPort adds informers to cluster, which is the client for o.Cluster, and starts nothing.
// runsOn reports whether a pod of an account, other than a failed one, is on a node.
func NewTLSPort(o Options, cluster *kube.Client, runsOn func(node, namespace, account string) bool, registerer prometheus.Registerer) (*TLSPort, error) {
	if err := o.complete(); err != nil {
		return nil, err
	}
	p := &TLSPort{options: o, cluster: cluster, vms: vmregistry.New(cluster, o.Log), rootsChanged: pace.NewSignal()}
	if err := p.openAuthority(); err != nil {
		return nil, err
	}
	auth := &authn.Authenticator{TrustDomain: o.Mesh.TrustDomain, ClusterID: o.Mesh.ClusterID, VerifyChain: p.authority.VerifyClient}
	if p.cluster.Manifests() {
		key, err := authn.OpenTokenKey(o.Cluster.StateDir)
		if err != nil {
			return nil, err
		}
		auth.VerifyToken = key.Verify
	} else {
		auth.VerifyToken = authn.NewCache(kubeca.TokenReviewer{Cluster: p.cluster, Audiences: o.TokenAudiences}.Verify).Verify
	}
	p.serving = ca.NewServing(p.authority, o.ServerNames, o.Log)
	p.xds = xdsserver.New(xdsserver.Options{Authenticate: auth.Authenticate, Admit: p.vms.Admit, Registerer: registerer, Log: o.Log})
	p.reporter = newReporter(p)
	p.grpc = grpc.NewServer(append(xdsserver.GRPCOptions(), grpc.Creds(credentials.NewTLS(p.serving.TLSConfig())), grpc.WaitForHandlers(true))...)
	p.xds.Register(p.grpc)
	// Only a VM may trade one certificate for the next. Otherwise a node could keep the identity of any pod it once ran.
	renewal := *auth
	renewal.AdmitCertificate = p.vms.CheckAccount
	ca.NewService(ca.ServiceOptions{
		Authority: p.authority, Authenticate: renewal.Authenticate, TrustDomain: o.Mesh.TrustDomain,
		NodeAccounts: o.TrustedNodeAccounts, RunsOn: runsOn, TTL: o.TTL, MaxTTL: o.MaxTTL,
		Issued: p.reporter.issued, Registerer: registerer, Log: o.Log,
	}).Register(p.grpc)
	return p, nil
}

// XDS returns the xDS server, for feeding and querying. Run runs it.
func (p *TLSPort) XDS() *xdsserver.Server { return p.xds }

// Ready reports whether the port can complete a handshake, and the roots to verify it with are known.
func (p *TLSPort) Ready() bool { return p.Roots() != nil && p.serving.Ready() }

// Roots returns the trust bundle as PEM, or nil before there is one.
func (p *TLSPort) Roots() []byte {
	roots, _ := p.roots.Load().([]byte)
	return roots
}

// Run serves on lis until ctx ends.
func (p *TLSPort) Run(ctx context.Context, lis net.Listener) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range []func(context.Context) error{p.authority.Run, p.serving.Run, p.xds.Run, p.vms.Run, p.reporter.run, p.publish, p.keepRoot} {
		group.Go(func() error { return run(ctx) })
	}
	group.Go(func() error {
		if err := p.grpc.Serve(lis); ctx.Err() == nil {
			return fmt.Errorf("serve xDS and certificates: %w", err)
		}
		return nil
	})
	// Streams never end by themselves, and a proxy retries a request on another replica.
	<-ctx.Done()
	p.grpc.Stop()
	return group.Wait()
}

// publish passes each state of the CA on to the proxies, to Roots and, in manifest mode, to the root file.
func (p *TLSPort) publish(ctx context.Context) error {
	for {
		bundle, changed := p.authority.Current()
		if bundle != nil {
			roots := pki.EncodeCertificates(bundle.Roots...)
			if p.cluster.Manifests() {
				if err := atomicfile.Write(filepath.Join(p.options.Cluster.StateDir, ca.RootsFile), roots, 0o644); err != nil {
					return fmt.Errorf("publish the root: %w", err)
				}
			}
			p.xds.SetGeneration(bundle.Generation)
			p.roots.Store(roots)
			p.rootsChanged.Raise()
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		}
	}
}

// Lead does the work that one replica must do for all, until ctx ends.
func (p *TLSPort) Lead(ctx context.Context) error {
	var fault pace.Fault
	round := 0
	pace.Every(ctx, time.Second, func() {
		var err error
		if bundle, _ := p.authority.Current(); bundle == nil && p.selfMade {
			err = ca.Ensure(ctx, p.store, func() (ca.Files, error) { return p.firstRoot(ctx) })
		}
		if p.signer != nil && round%60 == 0 {
			err = p.signer.Sweep(ctx)
		}
		round++
		err = errors.Join(err, p.vms.Sweep(ctx, time.Now()))
		if fault.IsNew(ctx, err) {
			p.options.Log.Warn("the leader's upkeep of the CA and of VMs failed; retrying", "error", err)
		}
	})
	return nil
}

// id returns the identity of an account in this mesh.
func (p *TLSPort) id(namespace, account string) string {
	return pki.ID{TrustDomain: p.options.Mesh.TrustDomain, Namespace: namespace, ServiceAccount: cmp.Or(account, "default")}.String()
}
