package vm

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/ctl/bundle"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func wantEnviron(t *testing.T, m *Machine, want ...string) {
	t.Helper()
	for _, entry := range want {
		if !slices.Contains(m.Environ, entry) {
			t.Errorf("no %s in %q", entry, m.Environ)
		}
	}
}

func TestOurBundleBecomesTheProxysEnvironment(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "bundle")
	const awkward = `it's "$(text)" \ # too`
	expect.Error(t, bundle.Bundle{
		Namespace: "shop", Group: "db", ServiceAccount: "pg", Network: "dc1", Control: "192.0.2.1:15012", ServerName: "istiod.mesh.svc",
		Address: netip.MustParseAddr("fd00::"), ExcludePorts: []string{"2222"}, Extra: map[string]string{"NOTE": awkward},
		Roots: certificates.NewRoot("root").RootPEM(), Token: "secret",
	}.Write(dir), "")
	if mode := expect.Must(os.Stat(filepath.Join(dir, "istio-token"))).Mode(); mode != 0o600 {
		t.Errorf("the token has mode %v", mode)
	}
	m := expect.Must(Load(t.Context(), dir, []string{"SERVICE_ACCOUNT=override"}))
	wantEnviron(t, m, "PROXY_MODE=dedicated", "PACKET_MARK=1337", "NOTE="+awkward, "OUTPUT_CERTS=/var/lib/ambientd",
		"PROXY_WORKLOAD_INFO=shop/db-fd00-0000-0000-0000-0000-0000-0000-0000-dc1/override",
		"XDS_ADDRESS=192.0.2.1:15012", "CA_ADDRESS=192.0.2.1:15012", "ALT_CA_HOSTNAME=istiod.mesh.svc", "AUTH_TOKEN="+dir+"/istio-token")
	if m.Rules.DNS || !m.Rules.IPv6 || !slices.Equal(m.Rules.ExcludeInboundPorts, []uint16{22, 2222, 15020, 15021}) {
		t.Errorf("rules %+v", m.Rules)
	}
}

func TestIstiosBundleIsRead(t *testing.T) {
	dir := setup.WriteFiles(t, t.TempDir(), map[string][]byte{
		"cluster.env": []byte("\ufeff# made by istioctl\r\nISTIO_INBOUND_PORTS='8080'\r\nISTIO_LOCAL_EXCLUDE_PORTS='15090,15021,15020'\n" +
			"export ISTIO_NAMESPACE=shop # here\nISTIO_SERVICE_CIDR='*'\nISTIO_SVC_IP=\"192.0.2.7\"\nSERVICE_ACCOUNT='pg'\n" +
			"ISTIO_SERVICE_EXCLUDE_CIDR='198.51.100.9/24'\nISTIO_LOCAL_OUTBOUND_PORTS_EXCLUDE=2049\nPROV_CERT=/etc/certs\n"),
		"mesh.yaml": []byte("defaultConfig:\n  discoveryAddress: istiod.istio-system.svc:15012\n  proxyMetadata:\n    ISTIO_META_AUTO_REGISTER_GROUP: db\n"),
		"hosts":     []byte("192.0.2.1 istiod.istio-system.svc\n"),
	})
	m := expect.Must(Load(t.Context(), dir, nil))
	wantEnviron(t, m, "PROXY_WORKLOAD_INFO=shop/db-192.0.2.7/pg", "XDS_ADDRESS=192.0.2.1:15012", "ALT_XDS_HOSTNAME=istiod.istio-system.svc", "OUTPUT_CERTS=/etc/certs")
	r := m.Rules
	if !slices.Equal(r.ExcludeInboundPorts, []uint16{22, 15020, 15021, 15090}) || r.ExcludeOutboundPorts[0] != 2049 || r.ExcludeOutboundCIDRs[0].String() != "198.51.100.0/24" {
		t.Errorf("rules %+v", r)
	}
	if len(m.Warnings) != 1 || !strings.Contains(m.Warnings[0], "ISTIO_INBOUND_PORTS") {
		t.Errorf("warnings %q", m.Warnings)
	}
}

func TestMachineJoinsWithACertificateThatItDidNotSave(t *testing.T) {
	const id = "spiffe://td/ns/shop/sa/db"
	leaf := certificates.NewRoot("root").Leaf(id, time.Now().Add(-time.Minute), time.Hour)
	dir := setup.WriteFiles(t, t.TempDir(), map[string][]byte{
		"cluster.env": []byte("PILOT_ADDRESS=127.0.0.1:1\nINSTANCE_IP=192.0.2.7\n"),
		"key.pem":     leaf.KeyPEM(), "cert-chain.pem": leaf.ChainPEM(), "root-cert.pem": leaf.RootPEM(),
	})
	m := expect.Must(Load(t.Context(), dir, []string{"OUTPUT_CERTS=" + dir}))
	// The missing root file stops any fetch before it dials.
	certs := expect.Must(identity.New(identity.Options{CA: controlconn.Options{Address: "127.0.0.1:1", RootCA: "missing"}, OutputDir: dir}))
	setup.Start(t, certs.Run)
	if m.joined(certs.HasCertificate) {
		t.Error("capture would start before there is a certificate")
	}
	certs.Hold(id)
	expect.Eventually(t, "capture to start", func() bool { return m.joined(certs.HasCertificate) })
}

func TestBadSettingsAreNamed(t *testing.T) {
	const good = "PILOT_ADDRESS=192.0.2.1:15012\nINSTANCE_IP=192.0.2.7\n"
	for text, want := range map[string]string{
		"":                                       "set XDS_ADDRESS",
		good + "just words":                      "line 3",
		good + "A='open":                         "not closed",
		good + "A=$(reboot)":                     "not expanded",
		good + "A=two words":                     "needs quotes",
		good + "INSTANCE_IP=vm":                  "INSTANCE_IP",
		good + "ISTIO_LOCAL_EXCLUDE_PORTS=70000": `"70000" is not a port`,
		good + "ISTIO_SERVICE_EXCLUDE_CIDR=x":    "not a CIDR",
		good + "ISTIO_META_DNS_CAPTURE=maybe":    "true or false",
	} {
		_, err := Load(t.Context(), setup.WriteFiles(t, t.TempDir(), map[string][]byte{"cluster.env": []byte(text)}), nil)
		expect.Error(t, err, want)
	}
	_, err := Load(t.Context(), t.TempDir(), nil)
	expect.Error(t, err, "ambientctl vm bundle")
}

func FuzzParseEnv(f *testing.F) {
	f.Add("A='it'\\''s'\nexport B=\"a\\\"b\" # c\n")
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = ParseEnv(text)
		if strings.Contains(text, "\n") {
			return
		}
		if vars, err := ParseEnv("A='" + strings.ReplaceAll(text, "'", `'\''`) + "'"); vars["A"] != text {
			t.Errorf("%q came back as %q, %v", text, vars["A"], err)
		}
	})
}
