package sandbox_test

import (
	"strings"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func TestLabelMovesRunningPodsIntoAndOutOfTheMesh(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopPods()})
	db := m.Echo("shop/db", echoPort)
	checkCrossing(t, m, "shop/web", "shop/db", db, 4, inClear)
	early := m.Dial("shop/web", m.Addr("shop/db", echoPort))
	if err := harness.Exchange(early, 1, 1000); err != nil {
		t.Fatal(err)
	}

	for _, step := range []struct {
		enrolled bool
		want     crossing
	}{{true, inTunnel}, {false, inClear}, {true, inTunnel}} {
		m.Write("namespace.yaml", harness.Namespace("shop", step.enrolled))
		m.WaitEnrolled("shop/web", step.enrolled)
		m.WaitEnrolled("shop/db", step.enrolled)
		checkCrossing(t, m, "shop/web", "shop/db", db, 4, step.want)
		checkCrossing(t, m, "shop/web", "shop/db", db, 6, step.want)
		if err := harness.Exchange(early, 2, 100_000); err != nil {
			t.Fatalf("the connection from before the label, with enrolled = %t: %v", step.enrolled, err)
		}
	}
	if m.Pod("legacy/billing").Enrolled {
		t.Error("a pod of another namespace was enrolled")
	}
}

func TestPodsComeAndGoWithTheirManifests(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1")})

	for _, step := range []struct {
		name, pod, manifest string
		want                crossing
	}{
		{"in a labelled namespace", "shop/db", harness.Pod("shop/db", "node-1"), inTunnel},
		{"opted out", "shop/db", harness.Pod("shop/db", "node-1", "istio.io/dataplane-mode=none"), inClear},
		{"labelled itself, on a new node", "lone/db", harness.Pod("lone/db", "node-2", harness.Ambient), inTunnel},
		{"with an address of its own", "shop/db", harness.Pod("shop/db", "node-2") + "status: {podIP: 192.0.2.7}\n", inTunnel},
	} {
		t.Run(step.name, func(t *testing.T) {
			m := m.For(t)
			m.Apply("db.yaml", step.manifest)
			checkCrossing(t, m, "shop/web", step.pod, m.Echo(step.pod, echoPort), 4, step.want)
			if strings.Contains(step.manifest, "podIP") && m.Addr(step.pod, 1) != "192.0.2.7:1" {
				t.Errorf("the pod has the addresses %v", m.Pod(step.pod).IPs)
			}
			address := m.Addr(step.pod, echoPort)
			m.Remove("db.yaml")
			if err := m.Ping("shop/web", address); err == nil {
				t.Error("a removed pod still answers")
			}
		})
	}
}
