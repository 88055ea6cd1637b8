package cli

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/enroll"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

func newEnrollCommand(g *globals) *cobra.Command {
	return enrollmentCommand(g, true, &cobra.Command{
		Use:   "enroll NAMESPACE[/POD]",
		Short: "Put a namespace or a pod in the mesh",
		Long: `Label a namespace or a pod, and wait until its pods are captured, have their
certificates, and are known as such to every proxy. No pod restarts.

First it lists what would break: a program on one of the proxy's ports, or a
NetworkPolicy or CNI setting that blocks its tunnels or the kubelet's probes. If
anything would, it changes nothing and exits with status 2.`,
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

func enrollmentCommand(g *globals, join bool, cmd *cobra.Command) *cobra.Command {
	out := addOutputFlag(cmd)
	dryRun := cmd.Flags().Bool("dry-run", false, "only list what would change and break")
	force := cmd.Flags().Bool("force", false, "go ahead even if something would break")
	wait := cmd.Flags().Bool("wait", true, "wait until the change is true")
	timeout := cmd.Flags().Duration("timeout", 2*time.Minute, "how long to wait, or 0 for ever")
	var reset bool
	if join {
		cmd.Flags().BoolVar(&reset, "reset-existing", false, "also reset the connections that predate the enrolment, so that their clients reconnect in mutual TLS")
	}
	cmd.Args, cmd.ValidArgsFunction = cobra.ExactArgs(1), g.complete(live.Names(resource.Namespaces), live.Names(resource.Pods))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		scope, err := g.scope(args[0])
		if err != nil {
			return err
		}
		v, err := g.view(cmd.Context())
		if err != nil {
			return err
		}
		change, err := enroll.Plan(cmd.Context(), v, scope, join)
		if err != nil {
			return err
		}
		if reset && slices.ContainsFunc(live.Serving(v.Parts.Agents), func(in live.Instance) bool { return in.Istio }) {
			return errors.New("--reset-existing needs ambientd's agent, and a node has istio-cni")
		}
		if reset && !*wait {
			return errors.New("--reset-existing must wait, to take its label back")
		}
		change.ResetExisting = reset
		p := out.printer(cmd)
		for _, text := range change.Notes {
			p.linef("%s %s", p.warn("Note:"), text)
		}
		err = refuseBreaks(p, change.Breaks, *force)
		switch {
		case err != nil:
		case *dryRun && join:
			p.linef("Pods that would join the mesh: %d. Nothing was changed.", len(change.Moving))
		case *dryRun:
			p.linef("Pods that would leave the mesh: %d. Nothing was changed.", len(change.Moving))
		default:
			if err := change.Apply(cmd.Context()); err != nil {
				return err
			}
			if *wait {
				err = await(cmd, *timeout, change.WaitingFor)
			}
			if err = errors.Join(err, change.Finish(cmd.Context())); *wait && err == nil {
				printEnrolled(p, change, args[0], cmd.Name()+"ed")
			}
		}
		return cmp.Or(err, p.err, out.print(cmd, change, func(*printer) {}))
	}
	return cmd
}

// refuseBreaks lists what a change would break, and refuses the change unless it is forced.
func refuseBreaks(p *printer, breaks []string, force bool) error {
	for _, text := range breaks {
		p.linef("%s %s", p.bad("Would break:"), text)
	}
	if len(breaks) > 0 && !force {
		return refusal("nothing was changed; mend the above, or give --force")
	}
	return nil
}

func printEnrolled(p *printer, change *enroll.Change, name, state string) {
	for _, f := range change.Findings {
		if f.Code == health.Plaintext {
			p.linef("%s %s: %s. %s", p.warn("Note:"), f.Subject, f.Cause, f.Remedy)
		}
	}
	if slices.ContainsFunc(change.Pods, func(pod health.Pod) bool { return pod.Leaving }) {
		p.linef("Connections that were open finish through the proxy.")
	}
	inside := slices.DeleteFunc(slices.Clone(change.Pods), func(pod health.Pod) bool { return pod.Annotation == "" })
	p.linef("%s is %s. Pods in the mesh: %d of %d.", name, p.good(state), len(inside), len(change.Pods))
}
