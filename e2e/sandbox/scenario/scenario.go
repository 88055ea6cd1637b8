// Package scenario is the table of what traffic through the mesh must do.
//
// A scenario is a namespace of plain manifests and the results expected there.
// The table does not know how the mesh was started, so the same one runs with
// ambientd's parts and with Istio's. Where a part of Istio gives another result
// on purpose, the scenario says so, and docs/istio.md lists it.
//
// A runner starts a mesh with [Manifests], gives the proxy of [TunedNode] the
// settings [TunedEnv], has dry-run policies sent, and calls [Run].
package scenario

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
)

// Clients and servers have a node each, so that either end can be another proxy.
const (
	ClientNode = "node-1"
	ServerNode = "node-2"
	// TunedNode always runs ambient-proxy. It is in the clients' zone.
	TunedNode = "node-3"
)

// TunedEnv returns the settings of the proxy on [TunedNode].
func TunedEnv() []string {
	return []string{"OUTBOUND_TRAFFIC_POLICY=REGISTRY_ONLY", "LOG_FORMAT=json", "ACCESS_LOG_FILTER=" + accessLogFilter, "METRICS_RETENTION=1s"}
}

// Peers is a set of Istio's parts.
type Peers uint8

// The parts of Istio that can stand in for ours.
const (
	ZtunnelClient Peers = 1 << iota
	ZtunnelServer
	Istiod
	IstioCNI

	ztunnel = ZtunnelClient | ZtunnelServer
)

// Mesh is a running mesh, whose pods are those of a sandbox.
type Mesh struct {
	*harness.Mesh
	Peers Peers
	// Root signs the mesh's certificates.
	Root *certificates.Cert
	// Replace makes manifests the content of a file, which may be new. It returns
	// once the file's pods run. Calls do not overlap.
	Replace func(t *testing.T, file, manifests string)
	// ControlEnv returns the variables with which a proxy inside the pod
	// NAMESPACE/NAME reaches the control plane as that pod.
	ControlEnv func(t *testing.T, pod string) []string
}

// scenario is one row of the table. Its texts may use these variables:
//
//	${ns}            its namespace
//	${POD}, ${POD/6} a pod's addresses
//	${vip}, ${vip6}  the start of its own cluster IPs: ${vip}.1, ${vip6}1
//	${ext}           the start of its own addresses outside the cluster: ${ext}.0.1
type scenario struct {
	name      string
	namespace string
	ipv6      bool
	// alone is for a scenario that would disturb others. It runs after them.
	alone bool
	pods  []pod
	// later are pods that have an address, and that check starts.
	later     []pod
	manifests string
	// prepare runs before the calls, and check after them.
	prepare, check func(*run)
	calls          []call
}

// call says who answers when a pod connects to an address.
type call struct {
	from, to string
	// want lists every answer, in order and with ", " between. Each must be seen.
	want string
	// but is what is wanted instead if the mesh has any of the peers.
	but differs
	// erratic is the peers that give no one answer. With them the call is left out.
	erratic Peers
}

type differs map[Peers]string

func table() []scenario {
	return slices.Concat(services(), policies(), waypoints(), []scenario{otherNetwork()}, names(), transport(), tunnels(), telemetry())
}

func (s scenario) runnable() bool {
	disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/default/disable_ipv6")
	return !s.ipv6 || err == nil && string(disabled) == "0\n"
}

// variables gives the scenario at an index of the table addresses that no other has.
func (s scenario) variables(index int) *strings.Replacer {
	n := 100 + index
	pairs := []string{
		"${ns}", s.namespace, "${ext}", fmt.Sprint("241.", n),
		"${vip}", fmt.Sprint("10.96.", n), "${vip6}", fmt.Sprint("fd10:96::", n),
	}
	for i, p := range slices.Concat(s.pods, s.later) {
		pairs = append(pairs, "${"+p.name+"}", fmt.Sprintf("10.50.%d.%d", n, i+2), "${"+p.name+"/6}", fmt.Sprintf("fd00:50:%d::%d", n, i+2))
	}
	return strings.NewReplacer(pairs...)
}

// Manifests returns the nodes, and what every scenario starts with.
func Manifests() string {
	all := node(ClientNode, "a") + node(ServerNode, "b") + node(TunedNode, "a")
	for i, s := range table() {
		if !s.runnable() {
			continue
		}
		text := harness.Namespace(s.namespace, false)
		for _, p := range s.pods {
			text += p.manifest(s.ipv6)
		}
		all += s.variables(i).Replace(text + s.manifests)
	}
	return all
}

// Run runs each scenario as a subtest. The proxies must already know all of [Manifests].
func Run(t *testing.T, m Mesh) {
	var running sync.WaitGroup
	var changing sync.Mutex
	subtest := func(index int, s scenario) {
		t.Run(s.name, func(t *testing.T) {
			if !s.runnable() {
				t.Skip("this machine has no IPv6")
			}
			r := &run{T: t, mesh: m, namespace: s.namespace, variables: s.variables(index), changing: &changing}
			r.mesh.Mesh = m.For(t)
			s.run(r)
		})
	}
	for i, s := range table() {
		if !s.alone {
			// They mostly wait, so the limit on parallel tests would only slow them.
			running.Go(func() { subtest(i, s) })
		}
	}
	running.Wait()
	for i, s := range table() {
		if s.alone {
			subtest(i, s)
		}
	}
}

func (s scenario) run(r *run) {
	for _, p := range s.pods {
		if !p.closed {
			r.greet(p.name)
		}
	}
	if s.prepare != nil {
		s.prepare(r)
	}
	for _, c := range s.calls {
		r.expect(c)
	}
	if s.check != nil {
		s.check(r)
	}
}

// How many connections one call makes.
const callsAtLeast, callsAtMost = 12, 200

// expect makes enough connections that a missing answer is no accident.
func (r *run) expect(c call) {
	r.Helper()
	if r.has(c.erratic) {
		return
	}
	for peers, instead := range c.but {
		if r.has(peers) {
			c.want = instead
		}
	}
	seen, want := map[string]bool{}, strings.Split(r.expand(c.want), ", ")
	for i := 0; i < callsAtLeast || i < callsAtMost && len(seen) < len(want); i++ {
		if seen[r.ask(c.from, c.to)] = true; seen[silence] {
			break
		}
	}
	if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, want) {
		r.Errorf("%s to %s: got %q, want %q", c.from, c.to, got, want)
		r.logLastError(c.from)
	}
}
