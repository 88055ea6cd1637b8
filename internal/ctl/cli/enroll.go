package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/ctl/survey"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

func newEnrollCommand(g *globals) *cobra.Command {
	return enrollmentCommand(g, true, &cobra.Command{
		Use:   "enroll NAMESPACE[/POD]",
		Short: "Put a namespace or a pod in the mesh",
		Long: `Label a namespace or a pod, and wait until its pods are captured, have their
certificates, and are known as such to every proxy. No pod restarts.

First it lists what would break: a program on one of the proxy's ports, or a
NetworkPolicy that blocks port 15008 or the kubelet's probes. If anything would,
it changes nothing and exits with status 2.`,
	})
}

func newUnenrollCommand(g *globals) *cobra.Command {
	return enrollmentCommand(g, false, &cobra.Command{
		Use:   "unenroll NAMESPACE[/POD]",
		Short: "Take a namespace or a pod out of the mesh",
		Long: `Take a namespace or a pod out of the mesh, and wait until that is true. The
connections that pass through the proxy end.

First it lists what would break: policies that would no longer protect the pods.
If anything would, it changes nothing and exits with status 2.`,
	})
}

// enrollment is one change of membership.
type enrollment struct {
	*view
	scope survey.Scope
	join  bool
	// namespace and pods are as they were before the change.
	namespace *corev1.Namespace
	pods      []*corev1.Pod
	// moving are the pods whose membership changes.
	moving        []*corev1.Pod
	breaks, notes []string
}

func enrollmentCommand(g *globals, join bool, cmd *cobra.Command) *cobra.Command {
	out := addOutputFlag(cmd)
	dryRun := cmd.Flags().Bool("dry-run", false, "only list what would change and break")
	force := cmd.Flags().Bool("force", false, "go ahead even if something would break")
	wait := cmd.Flags().Bool("wait", true, "wait until the change is true")
	timeout := cmd.Flags().Duration("timeout", 2*time.Minute, "how long to wait, or 0 for ever")
	cmd.Args, cmd.ValidArgsFunction = cobra.ExactArgs(1), completeAny(complete(g, resource.Namespaces), complete(g, resource.Pods))
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		ctx, p, e := cmd.Context(), out.printer(cmd), &enrollment{join: join}
		if e.scope, err = g.scope(args[0]); err != nil {
			return err
		}
		m, err := g.mesh(ctx)
		if err != nil {
			return err
		}
		if e.view, err = observe(ctx, m); err != nil {
			return err
		}
		if err := e.plan(ctx); err != nil {
			return err
		}
		result := enrolled{Moving: []string{}, Breaks: e.breaks, Notes: e.notes}
		for _, pod := range e.moving {
			result.Moving = append(result.Moving, pod.Namespace+"/"+pod.Name)
		}
		for _, text := range e.notes {
			p.linef("%s %s", p.warn("Note:"), text)
		}
		for _, text := range e.breaks {
			p.linef("%s %s", p.bad("Would break:"), text)
		}
		switch {
		case len(e.breaks) > 0 && !*force:
			err = refusal("nothing was changed; mend the above, or give --force")
		case *dryRun:
			p.linef("Pods that would %s the mesh: %d. Nothing was changed.", map[bool]string{true: "join", false: "leave"}[join], len(e.moving))
		default:
			if err := e.label(ctx); err != nil {
				return err
			}
			if result.Changed = true; *wait {
				result.Pods, err = e.await(cmd, p, args[0], *timeout)
			}
		}
		return cmp.Or(err, p.err, out.print(cmd, result, func(*printer) {}))
	}
	return cmd
}

// enrolled is the output of enroll and unenroll.
type enrolled struct {
	// Changed is true if the label was written.
	Changed bool     `json:"changed"`
	Moving  []string `json:"moving"`
	Breaks  []string `json:"breaks,omitempty"`
	Notes   []string `json:"notes,omitempty"`
	// Pods are as the wait left them.
	Pods []survey.Pod `json:"pods,omitempty"`
}

func (e *enrollment) await(cmd *cobra.Command, p *printer, name string, timeout time.Duration) ([]survey.Pod, error) {
	var report *survey.Report
	if err := await(cmd, timeout, func(ctx context.Context) (waitingFor string, err error) {
		if report, err = survey.Take(ctx, e.Mesh, e.scope); err != nil {
			return "", err
		}
		return e.unsettled(ctx, report)
	}); err != nil {
		return nil, err
	}
	for _, f := range report.Findings {
		if f.Code == "Plaintext" {
			p.linef("%s %s: %s. %s", p.warn("Note:"), f.Subject, f.Cause, f.Remedy)
		}
	}
	inside := slices.DeleteFunc(slices.Clone(report.Pods), func(pod survey.Pod) bool { return pod.Annotation == "" })
	p.linef("%s is %s. Pods in the mesh: %d of %d.", name, p.good(cmd.Name()+"ed"), len(inside), len(report.Pods))
	return report.Pods, nil
}

// mode is the label's new value, or nil to remove it. A pod needs "none" to
// leave an enrolled namespace, and a namespace needs it where that is the default.
func (e *enrollment) mode() *string {
	if e.join {
		return new(membership.ModeAmbient)
	}
	if e.scope.Pod != "" {
		return new(membership.ModeNone)
	}
	for _, agent := range e.parts.Agents {
		if agent.Pod != nil && slices.Contains(agent.Pod.Spec.Containers[0].Env, corev1.EnvVar{Name: "AMBIENT_ENROLL_BY_DEFAULT", Value: "true"}) {
			return new(membership.ModeNone)
		}
	}
	return nil
}

func (e *enrollment) label(ctx context.Context) (err error) {
	change := kube.Metadata{Labels: map[string]*string{membership.ModeLabel: e.mode()}}
	if e.scope.Pod != "" {
		err = kube.PatchMetadata(ctx, e.Cluster, resource.Pods, e.pods[0], change)
	} else {
		err = kube.PatchMetadata(ctx, e.Cluster, resource.Namespaces, e.namespace, change)
	}
	if err != nil {
		return fmt.Errorf("changing the label %s: %w", membership.ModeLabel, err)
	}
	return nil
}

// unsettled names the first thing that keeps the change from being true.
func (e *enrollment) unsettled(ctx context.Context, report *survey.Report) (string, error) {
	var waits []string
	want := map[string]string{}
	for _, pod := range report.Pods {
		name := pod.Namespace + "/" + pod.Name
		moving := slices.ContainsFunc(e.moving, func(p *corev1.Pod) bool { return p.Name == pod.Name })
		switch {
		case moving && pod.Membership.Member != e.join:
			waits = append(waits, fmt.Sprintf("pod %s, of which its agent says: %s", name, pod.Membership.Detail))
		case pod.Problem != "" && pod.Membership.Member == e.join:
			waits = append(waits, fmt.Sprintf("pod %s: %s", name, pod.Problem))
		case moving && pod.Listeners == survey.Unknown && e.join:
			waits = append(waits, fmt.Sprintf("word of pod %s from node %s", name, pod.Node))
		case moving && e.join == (pod.Annotation == status.Enabled):
			want[name] = map[bool]string{true: "HBONE", false: "TCP"}[e.join]
		}
	}
	if waits != nil {
		return firstOf(waits), nil
	}
	parts, err := e.Parts(ctx)
	if err != nil {
		return "", err
	}
	running := slices.DeleteFunc(parts.Proxies, func(in live.Instance) bool { return !in.Ready })
	for _, answer := range live.Ask(ctx, running, func(ctx context.Context, in live.Instance) (stale []string, err error) {
		held, err := e.ConfigDump(ctx, in)
		if err != nil {
			return nil, err
		}
		for _, w := range held.Workloads {
			if name := w.Namespace + "/" + w.Name; want[name] != "" && want[name] != w.Protocol {
				stale = append(stale, name)
			}
		}
		return stale, nil
	}) {
		if answer.Err != nil {
			return "", answer.Err
		} else if answer.Value != nil {
			return fmt.Sprintf("%s to hear of %s", answer.Instance, strings.Join(answer.Value, ", ")), nil
		}
	}
	return "", nil
}
