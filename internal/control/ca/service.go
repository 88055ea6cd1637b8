package ca

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/url"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/caapi"
	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// Defaults for ServiceOptions.
const (
	DefaultTTL    = 24 * time.Hour
	DefaultMaxTTL = 90 * 24 * time.Hour
)

// ErrRefused marks an outside signer's decision not to issue, as opposed to its failure.
var ErrRefused = errors.New("the signer refused the request")

// ServiceOptions configure a Service.
type ServiceOptions struct {
	Authority    *Authority
	Authenticate func(context.Context) (authn.Caller, error)
	TrustDomain  string
	// NodeAccounts are the namespace/account names that may ask for the identities of pods on their own node.
	NodeAccounts []string
	// RunsOn reports whether a pod of an account is on a node.
	RunsOn func(node, namespace, account string) bool
	// TTL is the lifetime given when none is asked for, and MaxTTL the longest.
	TTL, MaxTTL time.Duration
	// Issued, if set, is told of each certificate.
	Issued func(caller authn.Caller, id pki.ID, by *Bundle)

	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// Service is the gRPC certificate service.
type Service struct {
	o        ServiceOptions
	requests *prometheus.CounterVec
	logLimit *rate.Limiter
}

// NewService returns the service.
func NewService(o ServiceOptions) *Service {
	o.MaxTTL = cmp.Or(o.MaxTTL, DefaultMaxTTL)
	o.TTL = min(cmp.Or(o.TTL, DefaultTTL), o.MaxTTL)
	factory := promauto.With(o.Registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "ambientd_ca_seconds_left", Help: "Time until the CA's own chain expires; 0 if there is no CA.",
	}, func() float64 {
		if b, _ := o.Authority.Current(); b != nil {
			return max(time.Until(b.Expiry()).Seconds(), 0)
		}
		return 0
	})
	return &Service{o: o, logLimit: rate.NewLimiter(1, 20), requests: factory.NewCounterVec(prometheus.CounterOpts{
		Name: "ambientd_ca_requests_total", Help: "Certificate requests, by gRPC code.",
	}, []string{"code"})}
}

// Register adds the service to g. The generated handler is not used, because it reads and
// decodes a request, as large as xDS on the same port needs, before anyone asks who sent it.
func (s *Service) Register(g *grpc.Server) {
	service := caapi.IstioCertificateService_ServiceDesc
	service.Methods = []grpc.MethodDesc{{
		MethodName: "CreateCertificate",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return s.createCertificate(ctx, func(req *caapi.IstioCertificateRequest) error { return decode(req) })
		},
	}}
	g.RegisterService(&service, nil)
}

func (s *Service) createCertificate(ctx context.Context, read func(*caapi.IstioCertificateRequest) error) (*caapi.IstioCertificateResponse, error) {
	var req caapi.IstioCertificateRequest
	var resp *caapi.IstioCertificateResponse
	caller, err := s.o.Authenticate(ctx)
	if err == nil {
		err = read(&req)
	}
	if err == nil {
		resp, err = s.issue(ctx, caller, &req)
	}
	s.requests.WithLabelValues(status.Code(err).String()).Inc()
	if err != nil && s.logLimit.Allow() {
		s.o.Log.Warn("no certificate issued", "caller", caller.Account(), "node", caller.Node, "error", err)
	}
	return resp, err
}

func (s *Service) issue(ctx context.Context, caller authn.Caller, req *caapi.IstioCertificateRequest) (*caapi.IstioCertificateResponse, error) {
	id, err := s.authorize(caller, req.GetMetadata().GetFields()[caapi.ImpersonatedIdentity].GetStringValue())
	if err != nil {
		return nil, err
	}
	csr, err := ParseCSR([]byte(req.GetCsr()))
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "bad certificate request: %v", err)
	}
	for _, uri := range csr.URIs {
		if uri.String() != id.String() {
			return nil, status.Errorf(codes.PermissionDenied, "the request names %.200s, but the caller may have only %s", uri, id)
		}
	}
	ttl := s.o.TTL
	if seconds := req.GetValidityDuration(); seconds > int64(s.o.MaxTTL/time.Second) {
		ttl = s.o.MaxTTL
	} else if seconds > 0 {
		ttl = time.Duration(seconds) * time.Second
	}

	chain, bundle, err := s.o.Authority.Sign(ctx, Request{CSR: csr, URIs: []*url.URL{id.URL()}, TTL: ttl})
	switch {
	case errors.Is(err, ErrRefused):
		return nil, status.Error(codes.PermissionDenied, err.Error())
	case errors.Is(err, ErrNotReady):
		return nil, status.Error(codes.Unavailable, err.Error())
	case err != nil:
		return nil, status.Error(codes.Internal, err.Error())
	}
	if s.o.Issued != nil {
		s.o.Issued(caller, id, bundle)
	}
	s.o.Log.Debug("certificate issued", "identity", id, "node", caller.Node, "serial", chain[0].SerialNumber, "expires", chain[0].NotAfter)
	resp := &caapi.IstioCertificateResponse{}
	for _, cert := range chain {
		resp.CertChain = append(resp.CertChain, string(pki.EncodeCertificates(cert)))
	}
	resp.CertChain = append(resp.CertChain, string(pki.EncodeCertificates(bundle.Roots...)))
	return resp, nil
}

// authorize returns the identity that the certificate is for: the caller's own, or the one that a node proxy wants.
func (s *Service) authorize(caller authn.Caller, wanted string) (pki.ID, error) {
	own := pki.ID{TrustDomain: s.o.TrustDomain, Namespace: caller.Namespace, ServiceAccount: caller.ServiceAccount}
	wanted = cmp.Or(wanted, own.String())
	if len(wanted) > 2048 {
		return pki.ID{}, status.Error(codes.InvalidArgument, "the identity is longer than 2048 bytes")
	}
	id, err := pki.ParseID(wanted)
	refuse := func(format string, args ...any) (pki.ID, error) {
		return pki.ID{}, status.Errorf(codes.PermissionDenied, "%s may not have %s: "+format, append([]any{caller.Account(), id}, args...)...)
	}
	switch {
	case err != nil:
		return pki.ID{}, status.Error(codes.InvalidArgument, err.Error())
	case id == own:
		return id, nil
	case id.TrustDomain != s.o.TrustDomain:
		return refuse("this CA serves trust domain %s", s.o.TrustDomain)
	case !slices.Contains(s.o.NodeAccounts, caller.Account()):
		return refuse("it is not in --trusted-node-accounts")
	case caller.Node == "":
		return refuse("its credential is not a token bound to a pod on a node")
	case !s.o.RunsOn(caller.Node, id.Namespace, id.ServiceAccount):
		return refuse("no pod of that account is on node %s", caller.Node)
	}
	return id, nil
}
