package identity

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/ambientd/ambientd/internal/mesh/caapi"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
)

// replicaTries is how often a request is sent before the backoff. While the API server is down,
// only a replica that has seen this proxy's token can answer.
const replicaTries = 3

// caSource asks control or istiod to sign a new key.
type caSource struct {
	conn        controlconn.Options
	impersonate bool
	ttl         time.Duration
}

func (s *caSource) address() string { return s.conn.Address }

func (*caSource) Run(ctx context.Context, _ func()) { <-ctx.Done() }

func (s *caSource) Fetch(ctx context.Context, id string) (*Certificate, error) {
	parsed, err := pki.ParseID(id)
	if err != nil {
		return nil, err
	}
	key, csr, err := pki.NewRequest(&x509.CertificateRequest{URIs: []*url.URL{parsed.URL()}})
	if err != nil {
		return nil, err
	}
	req := &caapi.IstioCertificateRequest{Csr: string(csr), ValidityDuration: int64(s.ttl / time.Second)}
	if s.impersonate {
		req.Metadata = &structpb.Struct{Fields: map[string]*structpb.Value{caapi.ImpersonatedIdentity: structpb.NewStringValue(id)}}
	}
	resp, err := s.call(ctx, req)
	for try := 1; try < replicaTries && status.Code(err) == codes.Unavailable; try++ {
		resp, err = s.call(ctx, req)
	}
	if err != nil {
		return nil, fmt.Errorf("CA %s: %w", s.conn.Address, err)
	}
	chain, roots, err := splitResponse(resp.GetCertChain())
	if err != nil {
		return nil, fmt.Errorf("the answer of CA %s: %w", s.conn.Address, err)
	}
	return NewCertificate(id, key, chain, roots)
}

// call dials for each request. Requests are hours apart, and a new connection has the current roots and
// client certificate, and can reach another replica.
func (s *caSource) call(ctx context.Context, req *caapi.IstioCertificateRequest) (*caapi.IstioCertificateResponse, error) {
	conn, err := s.conn.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return caapi.NewIstioCertificateServiceClient(conn).CreateCertificate(ctx, req)
}

func splitResponse(elements []string) (chain, roots []*x509.Certificate, err error) {
	last := len(elements) - 1
	if last < 1 {
		return nil, nil, errors.New("it needs a leaf and a trust bundle")
	}
	if chain, err = pki.ParseCertificates([]byte(strings.Join(elements[:last], "\n"))); err != nil {
		return nil, nil, err
	}
	roots, err = pki.ParseCertificates([]byte(elements[last]))
	return chain, roots, err
}
