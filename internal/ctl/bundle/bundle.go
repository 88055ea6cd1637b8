// Package bundle writes the files with which a VM joins the mesh. Their names are those of istioctl's bundle.
package bundle

import (
	_ "embed"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

//go:embed ambient-proxy.service
var unit []byte

// Bundle is what one VM, or all the VMs of a group, need.
type Bundle struct {
	Namespace, Group, ServiceAccount string
	Network, ClusterID               string
	// Control is the host:port at which the VM reaches control, and ServerName a name in control's certificate.
	Control, ServerName string
	// Address is the VM's IP. If it is not valid, the VM uses the one from which it reaches control.
	Address netip.Addr
	DNS     bool
	// ExcludePorts are local ports that are not captured.
	ExcludePorts []string
	// Extra are more variables for cluster.env, which win over the others.
	Extra map[string]string

	Roots []byte
	// Token is empty for a VM that gets its token from its platform.
	Token string
}

// Write puts the bundle in dir.
func (b Bundle) Write(dir string) error {
	if err := (controlconn.Options{Address: b.Control}).Check(); err != nil {
		return fmt.Errorf("control's %w", err)
	}
	if _, err := pki.ParseCertificates(b.Roots); err != nil {
		return fmt.Errorf("the mesh's root: %w", err)
	}
	env, err := b.env()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for _, file := range []struct {
		name string
		data []byte
		mode fs.FileMode
	}{
		{"cluster.env", env, 0o600},
		{"root-cert.pem", b.Roots, 0o644},
		{"istio-token", []byte(b.Token), 0o600},
		{"ambient-proxy.service", unit, 0o644},
	} {
		if len(file.data) == 0 {
			continue
		}
		if err := atomicfile.Write(filepath.Join(dir, file.name), file.data, file.mode); err != nil {
			return err
		}
	}
	return nil
}

func (b Bundle) env() ([]byte, error) {
	vars := map[string]string{
		"ISTIO_NAMESPACE":                b.Namespace,
		"SERVICE_ACCOUNT":                b.ServiceAccount,
		"ISTIO_META_AUTO_REGISTER_GROUP": b.Group,
		"ISTIO_META_CLUSTER_ID":          b.ClusterID,
		"ISTIO_META_NETWORK":             b.Network,
		"ISTIO_META_DNS_CAPTURE":         fmt.Sprint(b.DNS),
		"ISTIO_LOCAL_EXCLUDE_PORTS":      strings.Join(b.ExcludePorts, ","),
		"PILOT_ADDRESS":                  b.Control,
		"ISTIOD_SAN":                     b.ServerName,
	}
	if b.Address.IsValid() {
		vars["ISTIO_SVC_IP"] = b.Address.String()
	}
	maps.Copy(vars, b.Extra)
	var text []byte
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		odd := func(r rune) bool {
			return r != '_' && (r < 'A' || r > 'Z') && (r < 'a' || r > 'z') && (r < '0' || r > '9')
		}
		if name == "" || name[0] <= '9' || strings.ContainsFunc(name, odd) {
			return nil, fmt.Errorf("%q is not a variable name", name)
		}
		if strings.ContainsAny(vars[name], "\r\n\x00") {
			return nil, fmt.Errorf("the value of %s must be one line", name)
		}
		if vars[name] != "" {
			text = fmt.Appendf(text, "%s='%s'\n", name, strings.ReplaceAll(vars[name], "'", `'\''`))
		}
	}
	return text, nil
}
