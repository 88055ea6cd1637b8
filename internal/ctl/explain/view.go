package explain

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// View is a running mesh, and what its proxies should hold.
type View struct {
	*World
	Mesh  *live.Mesh
	Parts live.Parts
	// Guessed says why the default settings stand in for control's.
	Guessed error
	// UnreadPolicies says why no NetworkPolicy is known.
	UnreadPolicies error
}

// Observe reads a running mesh's objects, and translates them.
func Observe(ctx context.Context, m *live.Mesh) (*View, error) {
	parts, err := m.Parts(ctx)
	if err != nil {
		return nil, err
	}
	// Most of what the commands say holds without NetworkPolicies, which a user may lack the right to read.
	objects, err := m.Objects(ctx, slices.DeleteFunc(slices.Clone(translate.Kinds), func(kind *resource.Type) bool { return kind == resource.NetworkPolicies.Type })...)
	if err != nil {
		return nil, err
	}
	policies, unread := m.Objects(ctx, resource.NetworkPolicies.Type)
	settings, guessed := m.Settings(ctx, parts)
	world, err := NewWorld(settings, append(objects, policies...))
	if err != nil {
		return nil, err
	}
	for _, proxy := range parts.Proxies {
		world.ztunnels[proxy.Node] = world.ztunnels[proxy.Node] || proxy.Istio
	}
	world.istioCNIs, world.nodesKnown = map[string]bool{}, true
	for _, agent := range parts.Agents {
		world.istioCNIs[agent.Node] = world.istioCNIs[agent.Node] || agent.Istio
	}
	return &View{world, m, parts, guessed, unread}, nil
}

// ExplainRunning is Explain, corrected by what the agents and proxies on the connection's paths report.
func (v *View) ExplainRunning(ctx context.Context, source, destination, namespace string) (*Explanation, error) {
	draft, err := v.Explain(source, destination, namespace)
	if err != nil {
		return nil, err
	}
	var notes []string
	if v.UnreadPolicies != nil {
		notes = append(notes, fmt.Sprintf("NetworkPolicies were not checked: %v", v.UnreadPolicies))
	}
	if v.Guessed != nil {
		notes = append(notes, fmt.Sprintf("the mesh's default settings are assumed: %v", v.Guessed))
	}
	notes = append(notes, v.askParts(ctx, draft)...)
	e, err := v.Explain(source, destination, namespace)
	if err == nil {
		e.Notes = append(e.Notes, notes...)
	}
	return e, err
}

// askParts sets the World's Faults, Memberships and Proxy, and returns notes on what leaves them in doubt.
func (v *View) askParts(ctx context.Context, draft *Explanation) (notes []string) {
	peers := []Peer{draft.Source}
	for _, path := range draft.Paths {
		for _, hop := range path.Hops {
			peers = append(peers, hop.To)
		}
	}
	names, nodes, capturing := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for _, p := range peers {
		names[p.Name], nodes[p.Node], capturing[p.Node] = true, true, capturing[p.Node] || p.Captured
	}
	matters := func(r dump.Record) bool {
		return r.Kind == "policy" || r.Kind == "workload" && names[r.Namespace+"/"+r.Name]
	}
	want := dump.Of(v.Snapshot).Records()

	facts := &health.Facts{Pods: slices.Collect(maps.Values(v.pods))}
	asked := live.Parts{Agents: live.OnNodes(v.Parts.Agents, nodes), Proxies: live.OnNodes(live.Serving(v.Parts.Proxies), capturing)}
	facts.Ask(ctx, v.Mesh, asked, func(proxy live.Answer[dump.Dump]) {
		var config struct{ Decisions mesh.Options }
		if proxy.Node == draft.Source.Node && json.Unmarshal(proxy.Value.Config, &config) == nil {
			v.Proxy = config.Decisions
		}
		if proxy.Err != nil {
			notes = append(notes, fmt.Sprintf("the real outcome may differ: %v", proxy.Err))
		} else if lag := dump.Differences(want, proxy.Value.Records(), matters); lag != nil {
			notes = append(notes, fmt.Sprintf("the real outcome may differ: %s %s", proxy.Instance, FirstOf(lag)))
		}
	})
	for _, agent := range live.Serving(facts.Agents) {
		if agent.Err == nil {
			v.tellsKubelet[agent.Node] = agent.Value.TellsKubelet
		}
		if agent.Err != nil && !agent.Istio && capturing[agent.Node] {
			notes = append(notes, fmt.Sprintf("the capture rules were not checked: %v", agent.Err))
		}
	}
	v.Faults, v.Memberships = facts.CaptureFaults(capturing), facts.Memberships
	slices.Sort(notes)
	return notes
}

// Probe makes the explained connection, watches it for as long as hold, and sets e.Probe.
func (v *View) Probe(ctx context.Context, e *Explanation, hold time.Duration) error {
	pod := v.Pod(e.Source.Name)
	if pod == nil || pod.Spec.HostNetwork {
		return errors.New("--probe needs a source that is a pod with a network of its own")
	}
	if e.UDP || e.Destination.Addr() == outsideAddress() {
		return errors.New("--probe needs TCP, and for a host outside the cluster its address")
	}
	if v.Mesh.Cluster.Manifests() && !e.Source.Captured && e.Service != "" {
		return errors.New("--probe: the sandbox has no kube-proxy, so only an enrolled pod reaches a service; probe pod/NAMESPACE/NAME")
	}
	outcome, err := v.Mesh.Probe(ctx, v.Parts, pod, e.Destination, hold)
	if err == nil {
		e.Probe = &outcome
	}
	return err
}

// FirstOf keeps a list, which must not be empty, to one line.
func FirstOf(items []string) string {
	if len(items) == 1 {
		return items[0]
	}
	return fmt.Sprintf("%s (and %d more)", items[0], len(items)-1)
}
