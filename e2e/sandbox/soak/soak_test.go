// Package soak runs checksummed traffic through a mesh while faults are thrown
// at it, and checks what must hold whatever happens.
package soak

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

var (
	duration = flag.Duration("soak.duration", 0, "how long to go on once each fault has happened once")
	seed     = flag.Uint64("soak.seed", 1, "decides the faults and the traffic")
)

func TestMain(m *testing.M) { harness.Main(m) }

// The parts on steadyNode are never restarted, so a leak there has the whole
// run to show itself.
const steadyNode = "node-3"

var restartedNodes = []string{"node-1", "node-2"}

func strict(namespace string) string {
	return fmt.Sprintf("---\n{apiVersion: security.istio.io/v1, kind: PeerAuthentication, metadata: {name: strict, namespace: %s}, spec: {mtls: {mode: STRICT}}}\n", namespace)
}

func deny(name, account string) string {
	return fmt.Sprintf("---\n{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: %s, namespace: vault}, "+
		"spec: {action: DENY, rules: [{from: [{source: {principals: [cluster.local/ns/clients/sa/%s]}}]}]}}\n", name, account)
}

var manifests = harness.Namespace("clients", true) + harness.Namespace("vault", true) + harness.Namespace("outside", false) +
	harness.Pod("clients/web", "node-1") + harness.Pod("clients/api", steadyNode) +
	harness.Pod("clients/intruder", "node-2") + harness.Pod("clients/guest", "node-1") +
	harness.Pod("vault/db", "node-2") + harness.Pod("vault/cache", steadyNode) +
	harness.Pod("flip/app", steadyNode) + harness.Pod("outside/legacy", "node-2") +
	strict("vault") + strict("flip") + deny("no-intruder", "intruder")

func TestInvariantsHoldUnderFaults(t *testing.T) {
	m := harness.Up(t, harness.Options{
		Manifests: manifests, Files: map[string]string{"flip.yaml": harness.Namespace("flip", false)},
		// Partitions outlast the pings, and what is idle is soon released.
		Proxy: sandbox.Program{Env: []string{
			"HTTP2_PING_INTERVAL=1s", "HTTP2_PING_TIMEOUT=3s", "POOL_UNUSED_RELEASE_TIMEOUT=1s", "METRICS_RETENTION=5s",
			"KEEPALIVE_TIME=5s", "KEEPALIVE_INTERVAL=2s", "KEEPALIVE_RETRIES=3", "RUST_LOG=info,access=off",
		}},
	})
	s := &soak{t: t, m: m, random: rand.New(rand.NewPCG(*seed, 0))}
	for _, pod := range []string{"vault/db", "vault/cache", "flip/app", "outside/legacy", "clients/api"} {
		m.Echo(pod, port)
	}
	s.checkEveryPath()
	baseline := s.idleUsage()

	ctx, stop := context.WithCancel(t.Context())
	defer s.clients.Wait()
	defer stop()
	s.startTraffic(ctx)
	faults, counts := s.faults(), map[string]int{}
	names := slices.Sorted(maps.Keys(faults))
	for i, end := 0, time.Now().Add(*duration); !t.Failed() && (i < len(names) || time.Now().Before(end)); i++ {
		name := names[s.random.IntN(len(names))]
		if i < len(names) {
			name = names[i]
		}
		faults[name]()
		counts[name]++
		s.awaitProgress()
	}
	stop()
	s.clients.Wait()
	t.Logf("seed %d, faults %v", *seed, counts)
	t.Logf("%d MB checked over %d connections, of which faults cut %d; %d forbidden connections refused",
		s.bytes.Load()>>20, s.connections.Load(), s.cut.Load(), s.refused.Load())

	s.checkEveryPath()
	s.awaitUsage(baseline)
}
