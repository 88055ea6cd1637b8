package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/cluster"
	"github.com/ambientd/ambientd/internal/explain"
	"github.com/ambientd/ambientd/internal/live"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/probe"
	"github.com/ambientd/ambientd/internal/translate"
)

// explained is the output of explain.
type explained struct {
	*explain.Explanation
	Probe *probe.Result `json:"probe,omitempty"`
}

func newExplainCommand(g *globals) *cobra.Command {
	var dir, meshConfig, expect string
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
  ambientctl explain -f manifests/ 203.0.113.9 shop/db:5432 --expect deny`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeAny(complete(g, cluster.Pods), complete(g, cluster.Services)),
	}
	out := addOutputFlag(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&dir, "filename", "f", "", "read this `directory` of manifests, and no cluster; labels decide who is enrolled")
	flags.StringVar(&meshConfig, "mesh-config", "", "with -f, an Istio mesh configuration `file`")
	flags.StringVar(&expect, "expect", "", "exit with status 2 unless the `verdict` is this: allow or deny")
	flags.BoolVar(&probing, "probe", false, "also make the connection, with no data, and exit with status 2 if it disagrees")
	flags.DurationVar(&hold, "probe-hold", 2*time.Second, "how long a probe must stay open, if the server is silent, to count as let through")
	cmd.MarkFlagsMutuallyExclusive("filename", "probe")
	_ = cmd.MarkFlagDirname("filename") // These flags exist.
	_ = cmd.RegisterFlagCompletionFunc("expect", cobra.FixedCompletions([]string{"allow", "deny"}, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var result explained
		var err error
		switch {
		case flags.Changed("expect") && expect != "allow" && expect != "deny":
			err = fmt.Errorf("--expect %q is not allow or deny", expect)
		case hold <= 0:
			err = errors.New("--probe-hold must be more than 0")
		case flags.Changed("filename"):
			result.Explanation, err = explainManifests(dir, meshConfig, args, g.namespace())
		case meshConfig != "":
			err = errors.New("--mesh-config needs -f: a running mesh has its own settings")
		default:
			if !probing {
				hold = 0
			}
			result, err = explainRunning(cmd.Context(), g, args, hold)
		}
		if err != nil {
			return err
		}
		if err := out.print(cmd, result, result.print); err != nil {
			return err
		}
		switch p := result.Probe; {
		case expect != "" && explain.Verdict(expect) != result.Verdict:
			return refusal(fmt.Sprintf("expected %s, but the verdict is %s", expect, result.Verdict))
		case p == nil || result.Verdict == explain.Depends:
		case p.Open && result.Verdict != explain.Allow:
			return refusal("the probe was not refused")
		case !p.Open && result.Verdict == explain.Allow:
			return refusal(`the mesh should allow it, but the probe failed: check that the application listens on that port, then NetworkPolicies and "ambientctl status"`)
		}
		return nil
	}
	return cmd
}

func explainManifests(dir, meshConfig string, args []string, namespace string) (*explain.Explanation, error) {
	options := translate.Options{DryRunPolicies: true}
	if meshConfig != "" {
		data, err := os.ReadFile(meshConfig)
		if err == nil {
			err = options.ReadMeshConfig(data)
		}
		if err != nil {
			return nil, fmt.Errorf("--mesh-config: %w", err)
		}
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, fmt.Errorf("-f %q is not a directory", dir)
	}
	snapshot, err := cluster.Load(dir)
	if err != nil {
		return nil, err
	}
	objects := snapshot.All()
	explain.Assume(options, objects)
	world, err := explain.NewWorld(options, objects)
	if err != nil {
		return nil, err
	}
	return world.Explain(args[0], args[1], namespace)
}

// view is a running mesh, and what its proxies should hold.
type view struct {
	*live.Mesh
	*explain.World
	parts live.Parts
	// guessed says why the default settings stand in for control's.
	guessed error
}

func observe(ctx context.Context, m *live.Mesh) (*view, error) {
	parts, err := m.Parts(ctx)
	if err != nil {
		return nil, err
	}
	objects, err := m.Objects(ctx)
	if err != nil {
		return nil, err
	}
	settings, guessed := m.Settings(ctx, parts)
	world, err := explain.NewWorld(settings, objects)
	return &view{m, world, parts, guessed}, err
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
	expected, err := live.Expected(v.Snapshot)
	if err != nil {
		return result, err
	}
	var notes []string
	if v.guessed != nil {
		notes = append(notes, fmt.Sprintf("the mesh's default settings are assumed: %v", v.guessed))
	}
	want := expected.Records()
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
		if lag := live.Differences(want, answer.Value.Records(), func(r live.Record) bool {
			return r.Kind == "policy" || r.Kind == "workload" && involved[r.Namespace+"/"+r.Name]
		}); lag != nil {
			notes = append(notes, fmt.Sprintf("the real outcome may differ: %s %s", answer.Instance, firstOf(lag)))
		}
	}
	// Only now are the settings of the source's proxy known.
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
	result.Probe = &outcome
	return result, err
}

// firstOf keeps a long list to one line.
func firstOf(items []string) string {
	if len(items) == 1 {
		return items[0]
	}
	return fmt.Sprintf("%s (and %d more)", items[0], len(items)-1)
}

func (e explained) print(p *printer) {
	const shownPaths = 10
	verdict := func(v explain.Verdict) string {
		paint := map[explain.Verdict]func(string) string{explain.Allow: p.good, explain.Deny: p.bad, explain.Unreachable: p.bad, explain.Depends: p.warn}
		return paint[v](strings.ToUpper(string(v)))
	}
	var rows [][]string
	row := func(label, text string) {
		if text != "" {
			rows = append(rows, []string{label, text})
		}
	}
	peer := func(label string, peer explain.Peer, port uint16) {
		text := peer.Name
		if peer.Address.IsValid() {
			text += " " + peer.Address.String()
		}
		if port != 0 {
			text += fmt.Sprintf(" port %d", port)
		}
		if peer.Node != "" {
			text += " on " + peer.Node
		}
		row(p.bold(label), strings.TrimSpace(text))
		row("  captured", map[bool]string{true: "yes: ", false: "no: "}[peer.Captured]+peer.Capture)
	}
	peer("Source", e.Source, 0)
	row(p.bold("Dials"), e.Destination.String())
	row("  service", e.Service)
	// If some paths are left out, those that fail are the ones to see.
	paths := slices.Clone(e.Paths)
	slices.SortStableFunc(paths, func(a, b explain.Path) int { return cmp.Compare(b.Verdict, a.Verdict) })
	for i, path := range paths[:min(len(paths), shownPaths)] {
		if len(paths) > 1 {
			row(p.bold(fmt.Sprint("Path ", i+1)), fmt.Sprintf("%.3g%% of connections", 100*path.Share))
		}
		for _, hop := range path.Hops {
			if hop.Role != "" {
				peer(strings.ToUpper(hop.Role[:1])+hop.Role[1:], hop.To, hop.Port)
				row("  transport", map[bool]string{true: "mTLS (HBONE)", false: "plaintext"}[hop.MTLS])
			}
			if hop.MTLS {
				row("  client is", hop.ClientIdentity)
				row("  server is", hop.To.Identity)
			}
			row("  policies", strings.Join(hop.Policies, ", "))
			row("  decision", verdict(hop.Verdict)+": "+hop.Reason)
			if row("  by", hop.Policy); hop.Rule != nil {
				row(fmt.Sprintf("  rules[%d]", *hop.Rule), hop.RuleText)
			}
			if d := hop.DryRun; d != nil {
				row("  dry run", verdict(d.Verdict)+": "+cmp.Or(d.Policy, d.Reason))
			}
		}
	}
	if len(paths) > shownPaths {
		row(p.bold("More"), fmt.Sprintf("%d further paths are in -o yaml", len(paths)-shownPaths))
	}
	for _, note := range e.Notes {
		row(p.warn("Note"), note)
	}
	if e.Probe != nil {
		row(p.bold("Probe"), map[bool]string{true: "connected: ", false: "failed: "}[e.Probe.Open]+e.Probe.Detail)
	}
	row(p.bold("Verdict"), verdict(e.Verdict))
	p.table(rows...)
}
