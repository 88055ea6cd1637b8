package kubeca

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"log/slog"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// minExpiration is the shortest lifetime that the API lets a request ask for.
	minExpiration  = 10 * time.Minute
	defaultTimeout = time.Minute
	csrLabel       = "ambientd.io/ca-request"
)

type csr = certificatesv1.CertificateSigningRequest

// Signer forwards requests to the CertificateSigningRequest API.
type Signer struct {
	Cluster *kube.Client
	Name    string
	// Approve makes control approve its own requests. Otherwise an approver of the user's must.
	Approve bool
	// Timeout covers approval and signing. The default is a minute.
	Timeout time.Duration
	Log     *slog.Logger
}

// Sign is a ca.Forward. It deletes its request, whatever the outcome.
func (s Signer) Sign(ctx context.Context, r ca.Request) ([]*x509.Certificate, error) {
	if err := checkNames(r); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(s.Timeout, defaultTimeout))
	defer cancel()
	request, err := kube.Create(ctx, s.Cluster, resource.CertificateSigningRequests, &csr{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "ambientd-", Labels: map[string]string{csrLabel: "true"}},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request:           pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: r.CSR.Raw}),
			SignerName:        s.Name,
			ExpirationSeconds: new(int32(min(max(r.TTL, minExpiration)/time.Second, 1<<31-1))),
			Usages: []certificatesv1.KeyUsage{
				certificatesv1.UsageDigitalSignature, certificatesv1.UsageKeyEncipherment,
				certificatesv1.UsageServerAuth, certificatesv1.UsageClientAuth,
			},
		},
	})
	if err != nil {
		return nil, fmt.Errorf("create a CertificateSigningRequest: %w", err)
	}
	defer s.delete(ctx, request.Name)
	if s.Approve {
		if err := s.Cluster.Approve(ctx, request, "AmbientdAuthorized", "control has checked that the caller may have this identity"); err != nil {
			return nil, fmt.Errorf("approve CertificateSigningRequest %s: %w", request.Name, err)
		}
	}
	chain, err := s.await(ctx, request)
	if err != nil {
		return nil, fmt.Errorf("CertificateSigningRequest %s for %s: %w", request.Name, s.Name, err)
	}
	return chain, nil
}

// checkNames is needed because the outside signer reads the request itself, which is signed and cannot be edited.
func checkNames(r ca.Request) error {
	subjectAltName := asn1.ObjectIdentifier{2, 5, 29, 17}
	c := r.CSR
	exact := len(c.EmailAddresses) == 0 && fmt.Sprint(c.URIs, c.DNSNames, c.IPAddresses) == fmt.Sprint(r.URIs, r.DNSNames, r.IPs)
	for _, name := range c.Subject.Names {
		exact = exact && name.Value == "" // the Istio agent sends an empty organization
	}
	for _, e := range c.Extensions {
		// crypto/x509 skips the kinds of name that it does not know, and a signer may copy them.
		var names []asn1.RawValue
		rest, err := asn1.Unmarshal(e.Value, &names)
		exact = exact && e.Id.Equal(subjectAltName) && err == nil && len(rest) == 0 && len(names) == len(r.URIs)+len(r.DNSNames)+len(r.IPs)
	}
	if !exact {
		return fmt.Errorf("%w: a forwarded request must name exactly %v, with no subject and no other extension", ca.ErrRefused, r.URIs)
	}
	return nil
}

func (s Signer) await(ctx context.Context, request *csr) ([]*x509.Certificate, error) {
	backoff := pace.Backoff{First: 20 * time.Millisecond, Max: time.Second}
	for {
		awaited := "approved"
		for _, c := range request.Status.Conditions {
			switch {
			case c.Status != corev1.ConditionTrue:
			case c.Type == certificatesv1.CertificateApproved:
				awaited = "signed"
			case c.Type == certificatesv1.CertificateDenied:
				return nil, fmt.Errorf("%w: denied: %s: %s", ca.ErrRefused, c.Reason, c.Message)
			case c.Type == certificatesv1.CertificateFailed:
				return nil, fmt.Errorf("the signer failed: %s: %s", c.Reason, c.Message)
			}
		}
		if len(request.Status.Certificate) > 0 {
			return pki.ParseCertificates(request.Status.Certificate)
		}
		if !backoff.Sleep(ctx) {
			return nil, fmt.Errorf("it was not %s in time: %w", awaited, ctx.Err())
		}
		latest, err := kube.Get(ctx, s.Cluster, resource.CertificateSigningRequests, "", request.Name)
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
			return nil, err
		} else if err == nil {
			request = latest
		}
	}
}

func (s Signer) delete(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if err := kube.Delete(ctx, s.Cluster, resource.CertificateSigningRequests, "", name); err != nil && !apierrors.IsNotFound(err) {
		s.Log.Warn("cannot delete a finished CertificateSigningRequest", "name", name, "error", err)
	}
}

// Sweep deletes the requests that a replica left behind when it died.
func (s Signer) Sweep(ctx context.Context) error {
	list, err := kube.List(ctx, s.Cluster, resource.CertificateSigningRequests, resource.Filter{Labels: csrLabel})
	for _, request := range list {
		if request.Spec.SignerName == s.Name && time.Since(request.CreationTimestamp.Time) > 5*cmp.Or(s.Timeout, defaultTimeout) {
			s.delete(ctx, request.Name)
		}
	}
	return err
}
