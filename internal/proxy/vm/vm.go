// Package vm runs the proxy on a machine outside Kubernetes. It turns a bundle, ambientctl's or istioctl's,
// into the proxy's environment, and does the capturing that the agent does for a pod.
package vm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/netns/redirect"
)

// DefaultDir is where the bundle goes, and defaultOutputDir where the certificate is kept.
const (
	DefaultDir       = "/etc/ambientd"
	defaultOutputDir = "/var/lib/ambientd"
)

// Machine is a VM's settings.
type Machine struct {
	// Environ is the proxy's environment.
	Environ []string
	// Rules say what is captured.
	Rules redirect.Config
	// Warnings name the settings that have no effect.
	Warnings []string

	// certificate is the file that appears when the VM has joined. It is empty if certificates come from elsewhere.
	certificate string
}

// settings are variables by name, some of them Istio's and some the proxy's.
type settings map[string]string

// fallback sets a variable that has no value to the first of values that is not empty.
func (s settings) fallback(name string, values ...string) string {
	if value := cmp.Or(s[name], cmp.Or(values...)); value != "" {
		s[name] = value
	}
	return s[name]
}

// Load reads the bundle in dir. Variables in environ win over cluster.env, which wins over mesh.yaml.
func Load(ctx context.Context, dir string, environ []string) (*Machine, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	s, err := readSettings(dir, environ)
	if err != nil {
		return nil, err
	}
	m := &Machine{}
	if err := m.readCapture(s); err != nil {
		return nil, err
	}
	if err := s.connect(dir); err != nil {
		return nil, err
	}
	if err := s.identify(ctx); err != nil {
		return nil, err
	}
	s["PROXY_MODE"], s["PACKET_MARK"] = "dedicated", strconv.Itoa(redirect.ProxyMark)
	if s["SDS_SOCKET"] == "" && s["CERT_DIR"] == "" {
		m.certificate = filepath.Join(s.fallback("OUTPUT_CERTS", s["PROV_CERT"], defaultOutputDir), identity.SavedFile)
	}
	for _, name := range slices.Sorted(maps.Keys(s)) {
		m.Environ = append(m.Environ, name+"="+s[name])
	}
	return m, nil
}

// joined cannot go by the file alone: a certificate may be the Istio agent's, come from an SDS socket
// that the proxy found by itself, or have failed to be saved.
func (m *Machine) joined(hasCertificate func() bool) bool {
	_, err := os.Stat(m.certificate)
	return m.certificate == "" || err == nil || hasCertificate()
}

func readSettings(dir string, environ []string) (settings, error) {
	path := filepath.Join(dir, "cluster.env")
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the bundle (make one with `ambientctl vm bundle`): %w", err)
	}
	var s settings
	if s, err = ParseEnv(string(text)); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		s[name] = value
	}

	var mesh struct {
		DefaultConfig struct {
			DiscoveryAddress string            `yaml:"discoveryAddress"`
			ProxyMetadata    map[string]string `yaml:"proxyMetadata"`
		} `yaml:"defaultConfig"`
	}
	path = filepath.Join(dir, "mesh.yaml")
	text, err = os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(text, &mesh)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for name, value := range mesh.DefaultConfig.ProxyMetadata {
		s.fallback(name, value)
	}
	s.fallback("PILOT_ADDRESS", mesh.DefaultConfig.DiscoveryAddress)
	return s, nil
}

// connect fills in how control is reached.
func (s settings) connect(dir string) error {
	if s.fallback("XDS_ADDRESS", s["PILOT_ADDRESS"], s["CA_ADDR"]) == "" {
		return errors.New("the bundle does not say where control is: set XDS_ADDRESS")
	}
	s.fallback("CA_ADDRESS", s["CA_ADDR"], s["XDS_ADDRESS"])
	s.fallback("AUTH_TOKEN", filepath.Join(dir, "istio-token"))
	// istioctl writes a hosts file for the user to append to /etc/hosts. Reading it here saves that step.
	hosts, _ := os.ReadFile(filepath.Join(dir, "hosts"))
	for _, kind := range []string{"XDS", "CA"} {
		s.fallback(kind+"_ROOT_CA", filepath.Join(dir, "root-cert.pem"))
		s.fallback("ALT_"+kind+"_HOSTNAME", s["ISTIOD_SAN"])
		host, port, _ := net.SplitHostPort(s[kind+"_ADDRESS"])
		for line := range strings.Lines(string(hosts)) {
			if fields := strings.Fields(line); len(fields) > 1 && net.ParseIP(fields[0]) != nil && slices.Contains(fields[1:], host) {
				s[kind+"_ADDRESS"] = net.JoinHostPort(fields[0], port)
				s.fallback("ALT_"+kind+"_HOSTNAME", host)
				break
			}
		}
	}
	return nil
}

// identify fills in which workload this machine is.
func (s settings) identify(ctx context.Context) error {
	namespace := s.fallback("POD_NAMESPACE", s["ISTIO_NAMESPACE"], "default")
	account := s.fallback("SERVICE_ACCOUNT", "default")
	network := s.fallback("NETWORK", s["ISTIO_META_NETWORK"])
	s.fallback("ISTIO_META_NETWORK", network)

	if s.fallback("INSTANCE_IP", s["ISTIO_SVC_IP"]) == "" {
		local, err := controlconn.Options{Address: s["XDS_ADDRESS"], Mark: redirect.ProxyMark}.LocalAddr(ctx)
		if err != nil {
			return fmt.Errorf("find this machine's address (or set INSTANCE_IP): %w", err)
		}
		s["INSTANCE_IP"] = local.String()
	}
	ip, err := netip.ParseAddr(s["INSTANCE_IP"])
	if err != nil {
		return fmt.Errorf("INSTANCE_IP: %w", err)
	}
	hostname, _ := os.Hostname()
	hostname, _, _ = strings.Cut(hostname, ".")
	name := s.fallback("POD_NAME", hostname)
	if group := s["ISTIO_META_AUTO_REGISTER_GROUP"]; group != "" {
		name = xds.EntryName(group, ip, network)
	}
	s.fallback("PROXY_WORKLOAD_INFO", namespace+"/"+name+"/"+account)
	return nil
}
