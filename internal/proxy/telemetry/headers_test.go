package telemetry

import (
	"encoding/hex"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/mesh"
)

func TestRequestHeaders(t *testing.T) {
	for got, want := range map[string]string{
		Baggage(addPod(t, mesh.NewStore(), "web")): "k8s.cluster.name=Kubernetes,k8s.namespace.name=shop,k8s.pod.name=web," +
			"service.name=web-app,service.version=v1,cloud.availability_zone=z",
		Forwarded(netip.MustParseAddrPort("[::ffff:10.0.0.1]:5"), nil):                             `for="10.0.0.1:5"`,
		Forwarded(netip.MustParseAddrPort("[fd00::1]:5"), &mesh.Service{Hostname: "db.example"}):   `for="[fd00::1]:5";host=db.example`,
		ForwardedHost(`for="[fd00::1]:5"; Host="db.example";proto=http, for=x;host=other.example`): "db.example",
	} {
		if got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	if a := Traceparent(); !regexp.MustCompile(`^00-[0-9a-f]{32}-[0-9a-f]{16}-00$`).MatchString(a) || a == Traceparent() {
		t.Errorf("traceparent %s", a)
	}
	got := ParseBaggage(" k8s.job.name = backup;ttl=1 ,junk,service.name=,cloud.region=a b,service.version=v2")
	if got != (Peer{Workload: "backup", Version: "v2"}) {
		t.Errorf("baggage %+v", got)
	}
}

func FuzzHeadersCarryAValueWholeOrNotAtAll(f *testing.F) {
	for _, seed := range []string{"web", "", "a,k8s.namespace.name=bank", "a;host=b", "a\r\nb: c", `"`, "é", strings.Repeat("x", 300)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		w := &mesh.Workload{Profile: &mesh.Profile{Namespace: "shop", CanonicalName: value}, Placement: &mesh.Placement{}}
		if got := ParseBaggage(Baggage(w)); got != (Peer{Namespace: "shop"}) && got != (Peer{Namespace: "shop", App: value}) {
			t.Errorf("%q came back as %+v", value, got)
		}
		if got := ForwardedHost(Forwarded(from, &mesh.Service{Hostname: value})); got != "" && got != value {
			t.Errorf("%q came back as %q", value, got)
		}
	})
}

func FuzzParsedHeadersHoldOnlyShortPrintableText(f *testing.F) {
	for _, seed := range []string{"k8s.pod.name=a,cloud.region=b;c", "service.name=\xff", `for="x";host="a`, "host=a\nb", "=,=;"} {
		f.Add(seed)
	}
	safe := regexp.MustCompile(`^[!-~]{0,253}$`)
	f.Fuzz(func(t *testing.T, header string) {
		p := ParseBaggage(header)
		for _, value := range []string{p.Workload, p.Namespace, p.App, p.Version, p.Cluster, p.Region, p.Zone, ForwardedHost(header)} {
			if !safe.MatchString(value) || p.Principal != "" {
				t.Errorf("%q gave %q in %+v", header, value, p)
			}
		}
	})
}

func TestProxyHeader(t *testing.T) {
	const signature = "0d0a0d0a000d0a515549540a"
	for _, c := range []struct{ source, destination, identity, want string }{
		{"10.0.0.1:258", "10.96.0.1:80", "id", "21 11 0011 0a000001 0a600001 0102 0050 d0 0002 6964"},
		{"10.0.0.1:258", "[fd00::1]:80", "", "21 21 0024 00000000000000000000ffff0a000001 fd000000000000000000000000000001 0102 0050"},
	} {
		got := AppendProxyHeader([]byte{0xee}, netip.MustParseAddrPort(c.source), netip.MustParseAddrPort(c.destination), c.identity)
		if want := "ee" + signature + strings.ReplaceAll(c.want, " ", ""); hex.EncodeToString(got) != want {
			t.Errorf("got  %x\nwant %s", got, want)
		}
	}
}
