package pki

import (
	"crypto/x509"
	"fmt"
	"net/url"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
)

// ID is a mesh identity.
type ID struct {
	TrustDomain, Namespace, ServiceAccount string
}

// ParseID reads spiffe://<trust domain>/ns/<namespace>/sa/<account>.
func ParseID(s string) (ID, error) {
	id, err := spiffeid.FromString(s)
	if err != nil {
		return ID{}, fmt.Errorf("identity %q: %w", s, err)
	}
	parts := strings.Split(id.Path(), "/")
	if len(parts) != 5 || parts[1] != "ns" || parts[3] != "sa" {
		return ID{}, fmt.Errorf("identity %q: the path must be /ns/<namespace>/sa/<account>", s)
	}
	return ID{TrustDomain: id.TrustDomain().Name(), Namespace: parts[2], ServiceAccount: parts[4]}, nil
}

// URL returns the identity as it appears in a certificate.
func (id ID) URL() *url.URL {
	return &url.URL{Scheme: "spiffe", Host: id.TrustDomain, Path: "/ns/" + id.Namespace + "/sa/" + id.ServiceAccount}
}

func (id ID) String() string {
	return "spiffe://" + id.TrustDomain + "/ns/" + id.Namespace + "/sa/" + id.ServiceAccount
}

// IDs returns the mesh identities that cert names. Its other URIs are ignored.
func IDs(cert *x509.Certificate) []ID {
	var ids []ID
	for _, uri := range cert.URIs {
		if id, err := ParseID(uri.String()); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}
