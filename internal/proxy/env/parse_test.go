package env_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/proxy/env"
)

type config = *env.Config

func TestSettings(t *testing.T) {
	token := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(token, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	check := func(variables string, get func(config) any, want any) {
		t.Helper()
		c, err := env.Parse(strings.Split(variables, "|"))
		if err != nil {
			t.Errorf("%s: %v", variables, err)
		} else if got := get(c); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %#v, want %#v", variables, got, want)
		}
	}
	xds := func(c config) any { return c.XDS.Address }
	check("", xds, "localhost:15012")
	check("KUBERNETES_SERVICE_HOST=x", xds, "istiod.istio-system.svc:15012")
	check("XDS_ADDRESS=https://[fd00::1]:1", xds, "[fd00::1]:1")
	check("XDS_ADDRESS=", xds, "")
	check("PROXY_CONFIG=discoveryAddress: a:1", xds, "a:1")

	tokens := func(c config) any { return c.CA.TokenFile + "|" + c.CA.Token }
	check("AUTH_TOKEN="+token, tokens, token+"|")
	check("AUTH_TOKEN="+token+".later", tokens, token+".later|")
	check("AUTH_TOKEN=a.b.c", tokens, "|a.b.c")
	check("CA_HEADER_Tenant=a|XDS_HEADER_B=b", func(c config) any { return c.CA.Headers }, map[string]string{"tenant": "a"})
	check("CLUSTER_ID=a|ISTIO_META_CLUSTER_ID=b", func(c config) any { return c.XDS.ClusterID }, "b")
	check(`ISTIO_META_A=1|ISTIO_METAJSON_B=[true]|PROXY_CONFIG=proxyMetadata: {A: "0", ISTIO_META_C: x}`,
		func(c config) any { return c.Metadata }, map[string]any{"A": "1", "B": []any{true}, "C": "x"})

	drain := func(c config) any { return c.DrainTime }
	check("", drain, 5*time.Second)
	check("TERMINATION_GRACE_PERIOD_SECONDS=30", drain, 25*time.Second)
	check("TERMINATION_GRACE_PERIOD_SECONDS=10", drain, 9*time.Second)
	check("TERMINATION_GRACE_PERIOD_SECONDS=0", drain, time.Second)
	check("TERMINATION_GRACE_PERIOD_SECONDS=30|CONNECTION_TERMINATION_DEADLINE=2", drain, 2*time.Second)
	check("SECRET_TTL=2d", func(c config) any { return c.Certificates.TTL }, 48*time.Hour)

	workers := func(c config) any { return c.Workers }
	check("ZTUNNEL_CPU_LIMIT=4", workers, 2)
	check("ZTUNNEL_CPU_LIMIT=32|ZTUNNEL_RESOURCE_CPU_REQUEST=200m", workers, 8)
	check("ZTUNNEL_RESOURCE_CPU_LIMIT=500m", workers, 1)
	check("ZTUNNEL_CPU_LIMIT=10|ZTUNNEL_WORKER_THREADS=25%", workers, 3)
	check("ZTUNNEL_CPU_LIMIT=10|PROXY_CONFIG=concurrency: 0", workers, 10)

	check("", func(c config) any { return c.Sockets.Mark }, 1337)
	check("PACKET_MARK=0x539", func(c config) any { return c.Sockets.Mark }, 1337)
	check("ENABLE_ORIG_SRC=false", func(c config) any { return c.Sockets.OriginalSource }, env.Disabled)
	check("USER_TIMEOUT_ENABLED=true", func(c config) any { return c.Sockets.UserTimeout }, 27*time.Minute+45*time.Second)
	check("PROXY_MODE=dedicated|PROXY_WORKLOAD_INFO=shop/vm/db", func(c config) any { return c.Workload }, env.Workload{Namespace: "shop", Name: "vm", ServiceAccount: "db"})
	check("ISTIO_META_DNS_CAPTURE=no|ISTIO_META_DNS_PROXY_ADDR=localhost:53", func(c config) any { return c.DNS }, env.DNS{Port: 53})
	check("OUTBOUND_TRAFFIC_POLICY=REGISTRY_ONLY", func(c config) any { return c.Decisions.RefuseUnknown }, true)
	check("TLS12_ENABLED=true|XDS_ON_DEMAND=true", func(c config) any { return len(c.Warnings) }, 2)
}

func TestEveryBadVariableIsNamedAtOnce(t *testing.T) {
	bad := []string{
		"IPV6_ENABLED=maybe", "HTTP2_FRAME_SIZE=1", "KEEPALIVE_TIME=-1s", "SECRET_TTL=999999999999d", "RUST_LOG=loud", "LOG_FORMAT=xml",
		"ZTUNNEL_WORKER_THREADS=200%", "ZTUNNEL_CPU_LIMIT=NaN", "XDS_ADDRESS=http://a:1", "CA_ADDRESS=a:0", "PROXY_CONFIG=[", "ISTIO_METAJSON_A={",
		"ISTIO_META_DNS_PROXY_ADDR=53", "ACCESS_LOG_FILTER=x", "PROXY_WORKLOAD_INFO=a/b", "INSTANCE_IP=x", "LOCAL_XDS_PATH=x", "CA_HEADER_A=secret\n",
	}
	_, err := env.Parse(append(bad, "PROXY_MODE=dedicated"))
	for _, entry := range bad {
		if name, _, _ := strings.Cut(entry, "="); err == nil || !strings.Contains(err.Error(), name) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestTheDumpedFormHoldsNoCredential(t *testing.T) {
	c, err := env.Parse([]string{"AUTH_TOKEN=hunter2", "XDS_HEADER_KEY=hunter2", "ISTIO_META_KEY=hunter2"})
	if err != nil {
		t.Fatal(err)
	}
	if dump, err := json.Marshal(c); err != nil || strings.Contains(string(dump), "hunter2") {
		t.Errorf("%s: %v", dump, err)
	}
}

func FuzzAcceptedSettingsAreUsable(f *testing.F) {
	for _, seed := range []string{"1", "0", "-1", "50%", "500m", "1d", "0x10", "1e9", "concurrency: 3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		for _, name := range []string{"ZTUNNEL_WORKER_THREADS", "ZTUNNEL_RESOURCE_CPU_LIMIT", "CONNECTION_TERMINATION_DEADLINE", "PACKET_MARK", "PROXY_CONFIG"} {
			if c, err := env.Parse([]string{name + "=" + value}); err == nil && (c.Workers < 1 || c.DrainTime < 0 || c.Sockets.Mark < 0) {
				t.Errorf("%s=%q gives %+v", name, value, c)
			}
		}
	})
}
