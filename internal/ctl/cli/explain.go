package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/probe"
)

// explained is the output of explain.
type explained struct {
	*explain.Explanation
	Probe *probe.Result `json:"probe,omitempty"`
}

func newExplainCommand(g *globals) *cobra.Command {
	var path, meshConfig, expect string
	var probing bool
	var hold time.Duration
	cmd := &cobra.Command{
		Use:   "explain SOURCE DESTINATION[:PORT]",
		Short: "Show the path of a connection, and the policy that decides it",
		Long: `Show the path that a connection takes, and the policy and rule that decide it.

Each end is [NAMESPACE/]NAME, a hostname or an address. For a source a name means
a pod first, and for a destination a service first; pod/NAMESPACE/NAME and
svc/NAMESPACE/NAME choose. The port can be left out if only one is declared.`,
		Example: `  ambientctl explain shop/web shop/db:5432
  ambientctl explain shop/web shop/db:5432 --probe
  ambientctl explain -f manifests/ 203.0.113.9 shop/db:5432 --expect deny
  helm template shop ./chart | ambientctl explain -f - -n shop web db --expect allow`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeAny(complete(g, resource.Pods), complete(g, resource.Services)),
	}
	out := addOutputFlag(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&path, "filename", "f", "", "read the manifests at this `path` (a directory, a file or -), and no cluster; labels decide who is enrolled")
	flags.StringVar(&meshConfig, "mesh-config", "", "with -f, an Istio mesh configuration `file`")
	flags.StringVar(&expect, "expect", "", "exit with status 2 unless the `verdict` is this: allow or deny")
	flags.BoolVar(&probing, "probe", false, "also make the connection, with no data, and exit with status 2 if it disagrees")
	flags.DurationVar(&hold, "probe-hold", 2*time.Second, "how long a probe must stay open, if the server is silent, to count as let through")
	cmd.MarkFlagsMutuallyExclusive("filename", "probe")
	_ = cmd.RegisterFlagCompletionFunc("expect", cobra.FixedCompletions([]string{"allow", "deny"}, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var result explained
		var err error
		switch {
		case flags.Changed("expect") && expect != "allow" && expect != "deny":
			err = fmt.Errorf("--expect %q is not allow or deny", expect)
		case hold <= 0:
			err = errors.New("--probe-hold must be more than 0")
		case flags.Changed("filename"):
			result.Explanation, err = explainManifests(cmd.Context(), path, cmd.InOrStdin(), meshConfig, args, g)
		case meshConfig != "":
			err = errors.New("--mesh-config needs -f: a running mesh has its own settings")
		default:
			if !probing {
				hold = 0
			}
			result, err = explainRunning(cmd.Context(), g, args, hold)
		}
		// A probe that cannot be made leaves the explanation standing.
		if result.Explanation != nil {
			err = cmp.Or(out.print(cmd, result, result.print), err)
		}
		if err != nil {
			return err
		}
		switch p := result.Probe; {
		case expect != "" && explain.Verdict(expect) != result.Verdict:
			return refusal(fmt.Sprintf("expected %s, but the verdict is %s", expect, result.Verdict))
		case result.Verdict == explain.Allow && result.Blocked() != "" && (p == nil && expect != "" || p != nil && !p.Open):
			return refusal("the mesh allows it, but " + result.Blocked())
		case p == nil || result.Verdict == explain.Depends:
		case p.Open && result.Verdict != explain.Allow:
			return refusal("the probe was not refused")
		case !p.Open && result.Verdict == explain.Allow:
			return refusal(`the mesh should allow it, but the probe failed: check that the application listens on that port, then "ambientctl status"`)
		}
		return nil
	}
	return cmd
}

// explainRunning also probes, unless hold is 0.
func explainRunning(ctx context.Context, g *globals, args []string, hold time.Duration) (result explained, err error) {
	m, err := g.mesh(ctx)
	if err != nil {
		return result, err
	}
	v, err := observe(ctx, m)
	if err != nil {
		return result, err
	}
	if result.Explanation, err = v.Explain(args[0], args[1], g.namespace()); err != nil {
		return result, err
	}
	nodes := map[string]bool{result.Source.Node: result.Source.Captured}
	involved := map[string]bool{result.Source.Name: true}
	for _, path := range result.Paths {
		for _, hop := range path.Hops {
			nodes[hop.To.Node], involved[hop.To.Name] = nodes[hop.To.Node] || hop.To.Captured, true
		}
	}
	expected := dump.Of(v.Snapshot)
	var notes []string
	if v.NetworkPolicies, err = kube.List(ctx, m.Cluster, resource.NetworkPolicies, resource.Filter{}); err != nil {
		notes = append(notes, fmt.Sprintf("NetworkPolicies were not checked: %v", err))
	}
	if v.guessed != nil {
		notes = append(notes, fmt.Sprintf("the mesh's default settings are assumed: %v", v.guessed))
	}
	want := expected.Records()
	notes = append(notes, v.findFaults(ctx, nodes)...)
	proxies := slices.DeleteFunc(live.Serving(v.parts.Proxies), func(in live.Instance) bool { return !nodes[in.Node] })
	for _, answer := range live.Ask(ctx, proxies, m.ConfigDump) {
		if answer.Err != nil {
			notes = append(notes, fmt.Sprintf("the real outcome may differ: %v", answer.Err))
			continue
		}
		var config struct{ Decisions mesh.Options }
		if answer.Node == result.Source.Node && json.Unmarshal(answer.Value.Config, &config) == nil {
			v.Proxy = config.Decisions
		}
		if lag := dump.Differences(want, answer.Value.Records(), func(r dump.Record) bool {
			return r.Kind == "policy" || r.Kind == "workload" && involved[r.Namespace+"/"+r.Name]
		}); lag != nil {
			notes = append(notes, fmt.Sprintf("the real outcome may differ: %s %s", answer.Instance, firstOf(lag)))
		}
	}
	// Only now are the pods' faults and the settings of the source's proxy known.
	if result.Explanation, err = v.Explain(args[0], args[1], g.namespace()); err != nil {
		return result, err
	}
	if result.Notes = append(result.Notes, notes...); hold == 0 {
		return result, nil
	}
	pod := v.Pod(result.Source.Name)
	if pod == nil || pod.Spec.HostNetwork {
		return result, errors.New("--probe needs a source that is a pod with a network of its own")
	}
	if m.Cluster.Manifests() && !result.Source.Captured && result.Service != "" {
		return result, errors.New("--probe: the sandbox has no kube-proxy, so only an enrolled pod reaches a service; probe pod/NAMESPACE/NAME")
	}
	outcome, err := m.Probe(ctx, v.parts, pod, result.Destination, hold)
	if err == nil {
		result.Probe = &outcome
	}
	return result, err
}

// findFaults sets v.Faults for the pods on some nodes, and says which nodes it could not check.
func (v *view) findFaults(ctx context.Context, nodes map[string]bool) (notes []string) {
	v.Faults = map[string]explain.Fault{}
	for w := range v.Snapshot.Workloads() {
		if nodes[w.Node] && !slices.ContainsFunc(v.parts.Proxies, func(in live.Instance) bool { return in.Node == w.Node && in.Running }) {
			v.Faults[w.String()] = explain.NotServed
		}
	}
	agents := slices.DeleteFunc(live.Serving(v.parts.Agents), func(in live.Instance) bool { return !nodes[in.Node] || in.Istio })
	for _, answer := range live.Ask(ctx, agents, v.AgentStatus) {
		if answer.Err != nil {
			notes = append(notes, fmt.Sprintf("the capture rules were not checked: %v", answer.Err))
			continue
		}
		for _, pod := range answer.Value.Pods {
			switch name := pod.Namespace + "/" + pod.Name; {
			case pod.Rules == status.RulesAbsent || pod.Rules == status.RulesDiffer:
				v.Faults[name] = explain.RulesBroken
			case pod.Rules == status.RulesCorrect && !pod.Listening:
				v.Faults[name] = explain.NotServed
			}
		}
	}
	return notes
}
