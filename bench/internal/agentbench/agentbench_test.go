//go:build linux && e2e

package agentbench

import (
	"os"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/lab"
)

func TestMain(m *testing.M) {
	ServeAsNode()
	os.Exit(m.Run())
}

func TestAgentsCanBeMeasured(t *testing.T) {
	if err := Check(); err != nil {
		t.Skip(err)
	}
	cluster, err := Start(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer cluster.Close()
	for name, agent := range map[string]func(*testing.T) Agent{
		"ambientd": func(t *testing.T) Agent {
			dir := t.TempDir()
			if err := lab.Build(t.Context(), dir, "cmd/ambientd", "cmd/ambient-cni"); err != nil {
				t.Fatal(err)
			}
			return Ambientd(dir)
		},
		"istio-cni with iptables": func(t *testing.T) Agent { return Istio(lab.Peer(t, "ISTIO_CNI_DIR"), false) },
		"istio-cni with nftables": func(t *testing.T) Agent { return Istio(lab.Peer(t, "ISTIO_CNI_DIR"), true) },
	} {
		t.Run(name, func(t *testing.T) {
			r, err := cluster.Measure(t.Context(), agent(t), Load{Pods: 5, Adds: 5, Idle: time.Second})
			if err != nil {
				t.Fatal(err)
			}
			t.Logf("%+v", r)
			if r.Enroll <= 0 || r.AddP50 <= 0 || r.AddP99 < r.AddP50 || r.ResidentBytes <= 0 || r.PluginBytes <= 0 {
				t.Error("a figure is missing")
			}
		})
	}
}
