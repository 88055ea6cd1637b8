package control

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
)

// Options configure one replica. Every field has a default.
type Options struct {
	Cluster kube.Config
	Mesh    translate.Options
	// Name tells this replica from the others.
	Name string

	// ServerNames are the DNS names and IPs in control's own certificate.
	ServerNames []string
	// TrustedNodeAccounts are the namespace/account names of the node proxies.
	TrustedNodeAccounts []string
	TokenAudiences      []string

	// CACerts is a directory that may hold a plugged-in CA.
	CACerts     string
	TTL, MaxTTL time.Duration
	// SignerName forwards requests to the CertificateSigningRequest API. SignerRoots is a file of that signer's roots.
	SignerName, SignerRoots string
	SignerApprove           bool

	Log *slog.Logger
}

// complete fills in the defaults, and checks the result.
func (o *Options) complete() error {
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	o.Cluster.Writer, o.Cluster.Log = "ambientd-control", o.Log
	o.Mesh = o.Mesh.WithDefaults()
	if o.Name == "" {
		host, _ := os.Hostname()
		o.Name = withRandomSuffix(cmp.Or(host, "control"))
	}
	namespace := o.Mesh.SystemNamespace
	if len(o.ServerNames) == 0 {
		o.ServerNames = []string{"ambientd-control." + namespace + ".svc", "istiod." + namespace + ".svc", "localhost"}
	}
	if len(o.TrustedNodeAccounts) == 0 {
		o.TrustedNodeAccounts = []string{namespace + "/ztunnel", namespace + "/ambientd-proxy"}
	}
	if len(o.TokenAudiences) == 0 {
		o.TokenAudiences = []string{"istio-ca"}
	}
	return o.check()
}

func (o *Options) check() error {
	for _, setting := range []struct {
		name, value string
		check       func(string) []string
	}{
		{"namespace", o.Mesh.SystemNamespace, validation.IsDNS1123Label},
		{"root namespace", o.Mesh.RootNamespace, validation.IsDNS1123Label},
		{"trust domain", o.Mesh.TrustDomain, validation.IsDNS1123Subdomain},
		{"cluster domain", o.Mesh.ClusterDomain, validation.IsDNS1123Subdomain},
	} {
		if len(setting.check(setting.value)) > 0 {
			return fmt.Errorf("the %s %q is not a lower-case DNS name", setting.name, setting.value)
		}
	}
	for _, account := range o.TrustedNodeAccounts {
		if strings.Count(account, "/") != 1 {
			return fmt.Errorf("trusted node account %q must be namespace/account", account)
		}
	}
	switch {
	case !slices.Contains([]translate.AppPortTunnels{"", translate.ForPolicies, translate.Always, translate.Never}, o.Mesh.AppPortTunnels):
		return fmt.Errorf("--app-port-tunnels is %q, and must be policy, always or never", o.Mesh.AppPortTunnels)
	case o.TTL < 0 || o.MaxTTL < 0 || o.MaxTTL > 0 && o.TTL > o.MaxTTL:
		return errors.New("--cert-ttl must be positive, and at most --max-cert-ttl")
	case o.SignerName != "" && o.Cluster.Manifests != "":
		return errors.New("--signer-name needs an API server, so it cannot be used with --manifests")
	case (o.SignerName == "") != (o.SignerRoots == ""):
		return errors.New("--signer-name and --signer-roots go together: the CertificateSigningRequest API does not return roots")
	}
	return nil
}

func withRandomSuffix(name string) string { return strings.ToLower(name + "-" + rand.Text()[:6]) }
