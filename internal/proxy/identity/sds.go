package identity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	secretType = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret"
	sdsLeaf    = "default"
	sdsRoots   = "ROOTCA"
)

var errNoSecrets = errors.New("it has not sent a certificate and roots yet")

// sdsSource serves what an SDS server, such as the SPIRE agent, pushes.
type sdsSource struct {
	socket string
	log    *slog.Logger

	mu      sync.Mutex
	secrets sdsSecrets
	err     error // why the last stream ended
}

type sdsSecrets struct {
	key, chain, roots []byte
}

func (s *sdsSource) Fetch(_ context.Context, id string) (cert *Certificate, err error) {
	s.mu.Lock()
	secrets, err := s.secrets, cmp.Or(s.err, errNoSecrets)
	s.mu.Unlock()
	if secrets.chain != nil && secrets.roots != nil {
		cert, err = parseCertificate(id, secrets.key, secrets.chain, secrets.roots)
	}
	if err != nil {
		return nil, fmt.Errorf("SDS server %s: %w", s.socket, err)
	}
	return cert, nil
}

func (s *sdsSource) Run(ctx context.Context, changed func()) {
	for failures := 0; ; failures++ {
		err := s.stream(ctx, func() { failures = 0; changed() })
		if ctx.Err() != nil {
			return
		}
		s.mu.Lock()
		s.err = err
		s.mu.Unlock()
		s.log.Warn("SDS stream ended; reconnecting", "socket", s.socket, "error", err)
		if !pace.Sleep(ctx, backoff(failures, 10*time.Second)) {
			return
		}
	}
}

func (s *sdsSource) stream(ctx context.Context, changed func()) error {
	conn, err := grpc.NewClient("unix:"+s.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := secretv3.NewSecretDiscoveryServiceClient(conn).StreamSecrets(ctx)
	if err != nil {
		return err
	}
	names := []string{sdsLeaf, sdsRoots}
	req := &discoveryv3.DiscoveryRequest{Node: &corev3.Node{Id: "ambient-proxy"}, TypeUrl: secretType, ResourceNames: names}
	for {
		// A failed send ends the stream, and Recv has the reason.
		_ = stream.Send(req)
		resp, err := stream.Recv()
		if err != nil {
			return err
		}
		req = &discoveryv3.DiscoveryRequest{TypeUrl: secretType, ResourceNames: names, VersionInfo: req.GetVersionInfo(), ResponseNonce: resp.GetNonce()}
		if err := s.apply(resp); err != nil {
			s.log.Error("refused a secret from the SDS server", "socket", s.socket, "error", err)
			req.ErrorDetail = status.New(codes.InvalidArgument, err.Error()).Proto()
			continue
		}
		req.VersionInfo = resp.GetVersionInfo()
		changed()
	}
}

func (s *sdsSource) apply(resp *discoveryv3.DiscoveryResponse) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := s.secrets
	for _, resource := range resp.GetResources() {
		var secret tlsv3.Secret
		if resource.UnmarshalTo(&secret) != nil {
			return fmt.Errorf("a resource of type %s is not a Secret", resource.GetTypeUrl())
		}
		var err error
		switch secret.GetName() {
		case sdsLeaf:
			next.key = inline(secret.GetTlsCertificate().GetPrivateKey())
			next.chain = inline(secret.GetTlsCertificate().GetCertificateChain())
			err = checkPair(next.key, next.chain)
		case sdsRoots:
			next.roots = trustBundle(secret.GetValidationContext())
			_, err = pki.ParseCertificates(next.roots)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", secret.GetName(), err)
		}
	}
	s.secrets = next
	return nil
}

func checkPair(keyPEM, chainPEM []byte) error {
	key, err := pki.ParseKey(keyPEM)
	if err != nil {
		return err
	}
	chain, err := pki.ParseCertificates(chainPEM)
	if err == nil && !pki.Certifies(chain[0], key.Public()) {
		return errors.New("the private key does not match the certificate")
	}
	return err
}

// trustBundle also reads Envoy's SPIFFE validator, which SPIRE sends by default. Only a lone trust domain is
// taken from it: merging several would let each of their CAs vouch for the others' identities.
func trustBundle(v *tlsv3.CertificateValidationContext) []byte {
	var spiffe tlsv3.SPIFFECertValidatorConfig
	if v.GetCustomValidatorConfig().GetTypedConfig().UnmarshalTo(&spiffe) == nil && len(spiffe.GetTrustDomains()) == 1 {
		return inline(spiffe.GetTrustDomains()[0].GetTrustBundle())
	}
	return inline(v.GetTrustedCa())
}

func inline(source *corev3.DataSource) []byte {
	if text := source.GetInlineString(); text != "" {
		return []byte(text)
	}
	return source.GetInlineBytes()
}
