package lab

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Where istiod listens in the fabric.
const (
	IstiodTLS       = FabricIP + ":15012" // xDS and the CA, as istiod.istio-system.svc or localhost
	IstiodPlaintext = "127.0.0.1:15010"   // xDS with no token
	IstiodHTTP      = "127.0.0.1:8080"    // /ready and /debug
)

// Istiod is Istio's control plane, running beside the API server.
type Istiod struct {
	*Process
	// RootPEM is its root certificate.
	RootPEM []byte
}

// InstallIstioCRDs applies the definitions in Istio's charts directory.
func (c *Cluster) InstallIstioCRDs(ctx context.Context, chartsDir string) error {
	crds := filepath.Join(chartsDir, "base", "files", "crd-all.gen.yaml")
	if _, err := c.Kubectl(ctx, "apply", "--server-side", "--force-conflicts", "--validate=false", "-f", crds); err != nil {
		return err
	}
	_, err := c.Kubectl(ctx, "wait", "--for=condition=Established", "--timeout=5m", "-f", crds)
	return err
}

// StartIstiod runs the program pilot-discovery in ambient mode, as the Service
// istiod in istio-system, and returns when it is ready. It trusts the account
// istio-system/ztunnel as a node proxy. Entries of env override its settings.
func (c *Cluster) StartIstiod(ctx context.Context, program string, env ...string) (*Istiod, error) {
	if err := c.EnsureNamespace(ctx, "istio-system"); err != nil {
		return nil, err
	}
	if err := c.Expose(ctx, "istio-system", "istiod", "", corev1.ServicePort{Name: "https-dns", Port: 15012, Protocol: corev1.ProtocolTCP}); err != nil {
		return nil, err
	}
	p, err := c.StartProcess(append([]string{
		"PILOT_ENABLE_AMBIENT=true",
		"CA_TRUSTED_NODE_ACCOUNTS=istio-system/ztunnel",
		"ISTIOD_CUSTOM_HOST=localhost",
		"INJECT_ENABLED=false",
		"VALIDATION_WEBHOOK_CONFIG_NAME=",
		"INJECTION_WEBHOOK_CONFIG_NAME=",
		"ENABLE_LEADER_ELECTION=false",
		"PILOT_ENABLE_GATEWAY_API_DEPLOYMENT_CONTROLLER=false",
		"PILOT_ENABLE_GATEWAY_API_STATUS=false",
	}, env...), program, "discovery", "--kubeconfig", c.Kubeconfig, "--ctrlz_port", "0")
	if err != nil {
		return nil, err
	}
	istiod := &Istiod{Process: p}
	err = Await(ctx, "istiod", func(ctx context.Context) error {
		if err := c.get(ctx, "http://"+IstiodHTTP+"/ready"); err != nil {
			return err
		}
		root, err := c.Client.CoreV1().ConfigMaps("istio-system").Get(ctx, "istio-ca-root-cert", metav1.GetOptions{})
		if err == nil {
			istiod.RootPEM = []byte(root.Data["root-cert.pem"])
		}
		return err
	})
	if err != nil {
		p.Stop()
		return nil, fmt.Errorf("%w\n%s", err, tail(p.Log))
	}
	return istiod, nil
}

func (c *Cluster) get(ctx context.Context, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := c.HTTPClient().Do(req)
	if err != nil {
		return err
	}
	resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, resp.Status)
	}
	return nil
}
