package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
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
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// CAOptions configure a CAServer. Cluster and RunsOn are required, and so is StateDir in manifest mode.
type CAOptions struct {
	Cluster  *kube.Client
	StateDir string
	// Namespace is control's own, and Replica its pod's name.
	Namespace, Replica     string
	TrustDomain, ClusterID string

	// ServerNames are the DNS names and IPs in control's own certificate.
	ServerNames []string
	// TrustedNodeAccounts are the namespace/account names of the node proxies.
	TrustedNodeAccounts []string
	TokenAudiences      []string
	// RunsOn reports whether a pod of an account, other than a failed one, is on a node.
	RunsOn func(node, namespace, account string) bool

	// CACerts is a directory that may hold a plugged-in CA.
	CACerts     string
	TTL, MaxTTL time.Duration
	// SignerName forwards requests to the CertificateSigningRequest API. SignerRoots is a file of that signer's roots.
	SignerName, SignerRoots string
	SignerApprove           bool

	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// CAServer is a replica's TLS port: the CA and the xDS server behind one listener and one authenticator.
type CAServer struct {
	o         CAOptions
	store     ca.Store
	selfMade  bool
	signer    *kubeca.Signer
	authority *ca.Authority
	serving   *ca.Serving
	registry  *vmregistry.Registry
	xds       *xdsserver.Server
	grpc      *grpc.Server
	reporter  *reporter
	published published
}

func (o *CAOptions) complete() error {
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	o.Namespace = cmp.Or(o.Namespace, "istio-system")
	o.TrustDomain = cmp.Or(o.TrustDomain, "cluster.local")
	if len(o.ServerNames) == 0 {
		o.ServerNames = []string{"ambientd-control." + o.Namespace + ".svc", "istiod." + o.Namespace + ".svc", "localhost"}
	}
	if len(o.TrustedNodeAccounts) == 0 {
		o.TrustedNodeAccounts = []string{o.Namespace + "/ztunnel", o.Namespace + "/ambientd-proxy"}
	}
	if len(o.TokenAudiences) == 0 {
		o.TokenAudiences = []string{"istio-ca"}
	}
	if td, err := spiffeid.TrustDomainFromString(o.TrustDomain); err != nil || td.Name() != o.TrustDomain {
		return fmt.Errorf("trust domain %q may hold only lower-case letters, digits, dots, dashes and underscores", o.TrustDomain)
	}
	if i := slices.IndexFunc(o.TrustedNodeAccounts, func(a string) bool { return strings.Count(a, "/") != 1 }); i >= 0 {
		return fmt.Errorf("trusted node account %q must be namespace/account", o.TrustedNodeAccounts[i])
	}
	switch {
	case o.TTL < 0 || o.MaxTTL < 0 || o.MaxTTL > 0 && o.TTL > o.MaxTTL:
		return errors.New("--cert-ttl must be positive, and at most --max-cert-ttl")
	case o.SignerName != "" && o.Cluster.Manifests():
		return errors.New("--signer-name needs an API server, so it cannot be used with --manifests")
	case (o.SignerName == "") != (o.SignerRoots == ""):
		return errors.New("--signer-name and --signer-roots go together: the CertificateSigningRequest API does not return roots")
	}
	return nil
}

// NewCAServer wires the services. It adds informers to the cluster client, and starts nothing.
func NewCAServer(o CAOptions) (*CAServer, error) {
	if err := o.complete(); err != nil {
		return nil, err
	}
	s := &CAServer{o: o, registry: vmregistry.New(o.Cluster, o.Log), published: published{changed: make(chan struct{})}}
	if err := s.openAuthority(); err != nil {
		return nil, err
	}
	auth := &authn.Authenticator{TrustDomain: o.TrustDomain, ClusterID: o.ClusterID, VerifyChain: s.authority.VerifyClient}
	if o.Cluster.Manifests() {
		key, err := authn.OpenTokenKey(o.StateDir)
		if err != nil {
			return nil, err
		}
		auth.VerifyToken = key.Verify
	} else {
		auth.VerifyToken = authn.NewCache(kubeca.TokenReviewer{Cluster: o.Cluster, Audiences: o.TokenAudiences}.Verify).Verify
	}
	s.serving = ca.NewServing(s.authority, o.ServerNames, o.Log)
	s.xds = xdsserver.New(xdsserver.Options{Authenticate: auth.Authenticate, Admit: s.registry.Admit, Registerer: o.Registerer, Log: o.Log})
	s.reporter = newReporter(s)
	s.grpc = grpc.NewServer(append(xdsserver.GRPCOptions(), grpc.Creds(credentials.NewTLS(s.serving.TLSConfig())), grpc.WaitForHandlers(true))...)
	s.xds.Register(s.grpc)
	// Only a VM may trade one certificate for the next. Otherwise a node could keep the identity of any pod it once ran.
	renewal := *auth
	renewal.AdmitCertificate = s.registry.CheckAccount
	ca.NewService(ca.ServiceOptions{
		Authority: s.authority, Authenticate: renewal.Authenticate, TrustDomain: o.TrustDomain,
		NodeAccounts: o.TrustedNodeAccounts, RunsOn: o.RunsOn, TTL: o.TTL, MaxTTL: o.MaxTTL,
		Issued: s.reporter.issued, Registerer: o.Registerer, Log: o.Log,
	}).Register(s.grpc)
	return s, nil
}

// XDS returns the xDS server, for feeding and querying. Run runs it.
func (s *CAServer) XDS() *xdsserver.Server { return s.xds }

// Ready reports whether the port can complete a handshake, and the roots to verify it with are known.
func (s *CAServer) Ready() bool {
	roots, _ := s.Roots()
	return roots != nil && s.serving.Ready()
}

// Run serves on lis until ctx ends.
func (s *CAServer) Run(ctx context.Context, lis net.Listener) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range []func(context.Context) error{s.authority.Run, s.serving.Run, s.xds.Run, s.registry.Run, s.reporter.run, s.publish, s.keepRoot} {
		group.Go(func() error { return run(ctx) })
	}
	group.Go(func() error {
		if err := s.grpc.Serve(lis); ctx.Err() == nil {
			return fmt.Errorf("serve xDS and certificates: %w", err)
		}
		return nil
	})
	// Streams never end by themselves, and a proxy retries a request on another replica.
	<-ctx.Done()
	s.grpc.Stop()
	return group.Wait()
}

// Lead does the work that one replica must do for all, until ctx ends.
func (s *CAServer) Lead(ctx context.Context) error {
	var fault pace.Fault
	round := 0
	pace.Every(ctx, time.Second, func() {
		var err error
		if bundle, _ := s.authority.Current(); bundle == nil && s.selfMade {
			err = ca.Ensure(ctx, s.store, func() (ca.Files, error) { return s.firstRoot(ctx) })
		}
		if s.signer != nil && round%60 == 0 {
			err = s.signer.Sweep(ctx)
		}
		round++
		if err = errors.Join(err, s.registry.Sweep(ctx, time.Now())); fault.IsNew(ctx, err) {
			s.o.Log.Warn("the leader's upkeep of the CA and of VMs failed; retrying", "error", err)
		}
	})
	return nil
}

// id returns the identity of an account in this mesh.
func (s *CAServer) id(namespace, account string) string {
	return pki.ID{TrustDomain: s.o.TrustDomain, Namespace: namespace, ServiceAccount: cmp.Or(account, "default")}.String()
}
