package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// screenful is the most rows that a table of the whole mesh has without -A.
const screenful = 20

func newStatusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [NAMESPACE[/POD]]",
		Short: "Show whether the mesh works, and whether each pod is really in it",
		Long: `Show the mesh's parts, and compare for each pod its label, its annotation, the
rules in its kernel, the proxy's listeners and its certificate. Each difference
is listed with its cause and remedy. The exit status is 2 if there is a problem.

With no argument and no -n it covers the whole mesh on one screen: pods outside
the mesh are left out, and long tables are cut short. -A shows every row.`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: g.complete(live.Names(resource.Namespaces), live.Names(resource.Pods)),
	}
	out := addOutputFlag(cmd)
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "list every pod of every namespace")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var scope health.Scope
		switch {
		case len(args) == 1 && *all:
			return errors.New("give a name or -A, not both")
		case len(args) == 1:
			if scope, err = g.scope(args[0]); err != nil {
				return err
			}
		case !*all:
			scope.Namespace = g.overrides.Context.Namespace
		}
		m, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		report, err := health.Status(cmd.Context(), m, scope)
		if err != nil {
			return err
		}
		v, err := explain.Observe(cmd.Context(), m)
		if err == nil {
			report.AddReports(v.Reports, scope)
		} else {
			fmt.Fprintln(cmd.ErrOrStderr(), "ambientctl: policies were not checked:", err)
		}
		brief := !*all && scope.Namespace == ""
		if err := out.print(cmd, report, func(p *printer) { printStatus(p, report, brief) }); err != nil || report.Healthy {
			return err
		}
		return exitNo
	}
	return cmd
}

// scope reads NAMESPACE, NAMESPACE/POD, or with -n, POD.
func (g *globals) scope(text string) (health.Scope, error) {
	parts := strings.Split(text, "/")
	if namespace := g.overrides.Context.Namespace; namespace != "" && len(parts) == 1 {
		parts = []string{namespace, text}
	}
	if len(parts) > 2 || slices.Contains(parts, "") {
		return health.Scope{}, fmt.Errorf("%q is not NAMESPACE or NAMESPACE/POD", text)
	}
	return health.Scope{Namespace: parts[0], Pod: strings.Join(parts[1:], "")}, nil
}

func printStatus(p *printer, r *health.Report, brief bool) {
	table := func(header string, rows [][]string) {
		shown := rows
		if brief {
			shown = rows[:min(len(rows), screenful)]
		}
		if len(rows) > 0 {
			p.linef("")
			p.table(append([][]string{strings.Fields(header)}, shown...)...)
		}
		if len(shown) < len(rows) {
			p.linef("and %d more (see -A)", len(rows)-len(shown))
		}
	}
	part := func(in *live.Instance, version string) string {
		switch {
		case in == nil:
			return p.bad("none")
		case !in.Running:
			return p.bad("down")
		case !in.Ready:
			return p.bad("not ready")
		case in.Istio:
			version = "Istio"
		}
		return p.good("ready") + " (" + cmp.Or(version, health.Unknown) + ")"
	}
	var nodes, pods [][]string
	for _, n := range r.Nodes {
		nodes = append(nodes, []string{n.Name, part(n.Agent, n.AgentVersion), part(n.Proxy, n.ProxyVersion), cmp.Or(n.Backend, "-"), strconv.Itoa(n.Served)})
	}
	enrolled, broken := 0, 0
	for _, pod := range r.Pods {
		switch {
		case pod.Problem != "":
			pods = slices.Insert(pods, broken, podRow(p, pod))
			broken++
		case pod.Annotation == status.Enabled:
			enrolled++
			pods = append(pods, podRow(p, pod))
		case pod.Membership.Member || !brief:
			pods = append(pods, podRow(p, pod))
		}
	}
	state := p.good("healthy")
	if !r.Healthy {
		state = p.bad("has problems")
	}
	p.table(
		[]string{p.bold("Mesh"), state},
		[]string{p.bold("Control"), fmt.Sprintf("%d of %d ready", live.CountReady(r.Controls), len(r.Controls))},
		[]string{p.bold("Pods"), fmt.Sprintf("%d enrolled, %d with problems, %d outside", enrolled, broken, len(r.Pods)-enrolled-broken)},
	)
	table("NODE AGENT PROXY BACKEND PODS", nodes)
	table("POD NODE LABEL ANNOTATION RULES LISTENERS CERTIFICATE PLAINTEXT", pods)
	if len(r.Pods) == 1 {
		var connections [][]string
		for _, c := range r.Pods[0].Plaintext {
			connections = append(connections, []string{c.Local.String(), c.Remote.String()})
		}
		table("PLAINTEXT-LOCAL REMOTE", connections)
	}
	if len(pods) > 0 && slices.ContainsFunc(r.Nodes, func(n health.Node) bool { return n.Agent != nil && n.Agent.Istio }) {
		p.linef("")
		p.linef("istio-cni does not report a pod's rules or its plaintext connections.")
	}
	for i, f := range r.Findings {
		p.linef("")
		if brief && i == screenful {
			p.linef("and %d more findings (see -A)", len(r.Findings)-i)
			break
		}
		label := map[health.Severity]string{health.Problem: p.bad("Problem"), health.Warning: p.warn("Warning")}[f.Severity]
		p.linef("%s: %s: %s", label, f.Subject, f.Cause)
		p.linef("         %s", f.Remedy)
	}
}

func podRow(p *printer, pod health.Pod) []string {
	name := pod.String()
	if pod.Leaving && pod.Problem == "" {
		return []string{name, pod.Node, string(pod.Membership.Reason), "-", "leaving", pod.Listeners, "-", "-"}
	}
	if !pod.Membership.Member && pod.Problem == "" {
		return []string{name, pod.Node, string(pod.Membership.Reason), "-", "-", "-", "-", "-"}
	}
	judge := func(text, good string) string {
		if text == good || text == health.Unknown {
			return text
		}
		return p.bad(text)
	}
	label, certificate, plaintext := "ambient", judge(pod.Certificate, health.CertificateValid), strconv.Itoa(pod.PlaintextConnections)
	if !pod.Membership.Member {
		label = string(pod.Membership.Reason)
	}
	if !pod.Expires.IsZero() {
		certificate += " " + duration.ShortHumanDuration(time.Until(pod.Expires))
	}
	if pod.Rules == status.RulesUnknown {
		plaintext = health.Unknown
	}
	return []string{
		name, pod.Node, label, judge(cmp.Or(pod.Annotation, "none"), status.Enabled),
		judge(strings.ToLower(string(pod.Rules)), "correct"), judge(pod.Listeners, health.ListenersUp), certificate, judge(plaintext, "0"),
	}
}
