// Package authn finds out who is calling the xDS server or the CA.
package authn

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/ambientd/ambientd/internal/mesh/pki"
)

const maxTokenSize = 16 << 10

// ErrUnavailable marks a credential that could not be checked, as opposed to one that was refused.
var ErrUnavailable = errors.New("the token cannot be checked now")

// Caller is an authenticated client. Pod and Node are set only by a token that is bound to a pod.
type Caller struct {
	Namespace      string `json:"namespace"`
	ServiceAccount string `json:"serviceAccount"`
	Pod            string `json:"pod,omitempty"`
	Node           string `json:"node,omitempty"`
}

// Account returns namespace/account.
func (c Caller) Account() string { return c.Namespace + "/" + c.ServiceAccount }

// Authenticator accepts a client certificate from this mesh, or else a bearer token.
type Authenticator struct {
	TrustDomain string
	// ClusterID must equal the clusterid header of a caller that sends one with its token.
	ClusterID string
	// VerifyChain checks a client's certificate chain against the current roots.
	VerifyChain func(chain []*x509.Certificate) error
	// AdmitCertificate, if set, can refuse the holder of a sound certificate, whose token is then tried.
	AdmitCertificate func(Caller) error
	// VerifyToken checks a bearer token.
	VerifyToken func(ctx context.Context, token string) (Caller, error)
}

// Authenticate returns the caller of a gRPC method, or a gRPC status that says why each credential was refused.
func (a *Authenticator) Authenticate(ctx context.Context) (Caller, error) {
	caller, certErr := a.byCertificate(ctx)
	if certErr == nil && a.AdmitCertificate != nil {
		certErr = a.AdmitCertificate(caller)
	}
	if certErr == nil {
		return caller, nil
	}
	caller, tokenErr := a.byToken(ctx)
	if tokenErr == nil {
		return caller, nil
	}
	code := codes.Unauthenticated
	if errors.Is(tokenErr, ErrUnavailable) {
		code = codes.Unavailable
	}
	return Caller{}, status.Errorf(code, "client certificate: %v; token: %v", certErr, tokenErr)
}

// The chain is checked at each call, not in the handshake: a connection can outlive both the certificate and its root.
func (a *Authenticator) byCertificate(ctx context.Context) (Caller, error) {
	var chain []*x509.Certificate
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok {
			chain = info.State.PeerCertificates
		}
	}
	if len(chain) == 0 {
		return Caller{}, errors.New("none sent")
	}
	if err := a.VerifyChain(chain); err != nil {
		return Caller{}, err
	}
	for _, id := range pki.IDs(chain[0]) {
		if id.TrustDomain == a.TrustDomain {
			return Caller{Namespace: id.Namespace, ServiceAccount: id.ServiceAccount}, nil
		}
	}
	return Caller{}, fmt.Errorf("it names no identity in trust domain %s", a.TrustDomain)
}

func (a *Authenticator) byToken(ctx context.Context) (Caller, error) {
	values := metadata.ValueFromIncomingContext(ctx, "authorization")
	if len(values) == 0 {
		return Caller{}, errors.New("none sent")
	}
	token, ok := strings.CutPrefix(values[0], "Bearer ")
	if !ok || len(token) > maxTokenSize {
		return Caller{}, fmt.Errorf("the authorization header must be a bearer token of at most %d bytes", maxTokenSize)
	}
	if ids := metadata.ValueFromIncomingContext(ctx, "clusterid"); len(ids) > 0 && a.ClusterID != "" && ids[0] != a.ClusterID {
		return Caller{}, fmt.Errorf("it is from cluster %q, and this is cluster %q", ids[0], a.ClusterID)
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	return a.VerifyToken(ctx, strings.TrimSpace(token))
}
