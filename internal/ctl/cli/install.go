package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/enroll"
	"github.com/ambientd/ambientd/internal/ctl/install"
	"github.com/ambientd/ambientd/internal/ctl/live"
)

// releaseCommand is what install, upgrade and uninstall share.
type releaseCommand struct {
	*cobra.Command
	g                *globals
	runner           install.Runner
	out              *format
	request          install.Request
	preset, revision string
	force            bool
}

func newInstallCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Install, "Install the mesh in a cluster",
		`Install the embedded chart as a Helm release, in istio-system unless -n is given.
The platform and the preset follow from the nodes and from the parts of Istio
that run. Values that you give overrule them. A namespace with no level of Pod
Security gets the level privileged.`)
	c.addValueFlags()
	return c.Command
}

func newUpgradeCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Upgrade, "Upgrade the mesh, or change its settings",
		`Move the release to the embedded chart. Values that were set earlier stay. If a
new pod cannot start, it says why and exits with status 2.`)
	c.addValueFlags()
	c.Flags().BoolVar(&c.request.ResetValues, "reset-values", false, "forget the values that were set or detected earlier")
	return c.Command
}

func newUninstallCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Uninstall, "Take every pod out of the mesh, and remove the mesh",
		`The agents first take their pods out of the mesh. The pods keep running, and talk
in plaintext from then on. The root certificate and your policies stay.

First it lists the policies that would no longer protect their pods. If there
are any, it changes nothing and exits with status 2.`)
	c.Flags().BoolVar(&c.force, "force", false, "go ahead even if policies would stop protecting pods")
	c.Flags().BoolVar(&c.request.NoHooks, "no-hooks", false, "do not remove the agents first, for when no pod can start")
	return c.Command
}

func newReleaseCommand(g *globals, runner install.Runner, action install.Action, short, long string) *releaseCommand {
	c := &releaseCommand{g: g, runner: runner, request: install.Request{Action: action}}
	c.Command = &cobra.Command{
		Use: string(action), Short: short, Long: long, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd.Context()) },
	}
	c.out = addOutputFlag(c.Command)
	flags := c.Flags()
	flags.StringVar(&c.request.Release, "release", "ambientd", "the name of the Helm release")
	flags.BoolVar(&c.request.DryRun, "dry-run", false, "print the release's objects and change nothing")
	flags.BoolVar(&c.request.Wait, "wait", true, "wait until the change is complete")
	flags.DurationVar(&c.request.Timeout, "timeout", 5*time.Minute, "how long to wait")
	return c
}

func (c *releaseCommand) addValueFlags() {
	flags := c.Flags()
	flags.StringArrayVarP(&c.request.Files, "values", "f", nil, "a YAML file of chart values, or - for standard input")
	flags.StringArrayVar(&c.request.Set, "set", nil, "chart values, as KEY=VALUE,...")
	flags.StringArrayVar(&c.request.SetString, "set-string", nil, "like --set, but each value is text")
	flags.StringVar(&c.preset, "preset", "", "the parts to install: full, agent, proxy, dataplane or cleanup")
	flags.StringVar(&c.revision, "revision", "", "the control plane's revision, which chooses among istiods")
}

func (c *releaseCommand) run(ctx context.Context) error {
	r := &c.request
	if c.g.sandbox() != nil {
		return fmt.Errorf("%s is for clusters, and the sandbox is addressed: see \"ambientctl sandbox\"", r.Action)
	}
	if r.Timeout <= 0 {
		return errors.New("--timeout must be above 0")
	}
	mesh, err := c.g.mesh(ctx)
	if err != nil {
		return err
	}
	r.Kubeconfig, r.KubeContext = c.g.loading.ExplicitPath, c.g.overrides.CurrentContext
	// A context's namespace holds applications, and pods beside the mesh are never enrolled.
	r.Namespace = cmp.Or(c.g.overrides.Context.Namespace, "istio-system")
	var revision *string
	if c.Flags().Changed("revision") {
		revision = &c.revision
	}
	if err := r.Choose(ctx, mesh, c.preset, revision); err != nil {
		return err
	}
	if r.Defaults != nil {
		fmt.Fprintln(c.ErrOrStderr(), "Detected, unless you set them:", strings.Join(r.Defaults, " "))
	}
	result, err := c.change(ctx, mesh)
	if errors.As(err, new(live.Hopeless)) {
		return refusal(fmt.Sprintf("the %s failed: %v\nNothing was undone. Mend that and run \"ambientctl upgrade\".", r.Action, err))
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return refusal(fmt.Sprintf("gave up after %s; \"ambientctl doctor\" may tell why:\n%v", r.Timeout, err))
	} else if err != nil {
		return err
	}
	return c.out.print(c.Command, result, func(p *printer) {
		text := result.Manifest
		if !r.DryRun {
			state := p.good(result.Status)
			if !r.Wait && r.Action != install.Uninstall {
				state = "applied, and its pods were not waited for"
			}
			p.linef("Release %s in %s is %s.", result.Release, result.Namespace, state)
			if r.Action != install.Install {
				return
			}
			text = result.Notes
		}
		for line := range strings.SplitSeq(strings.TrimSpace(text), "\n") {
			p.linef("%s", line)
		}
	})
}

func (c *releaseCommand) change(ctx context.Context, mesh *live.Mesh) (install.Result, error) {
	r := c.request
	rollout := install.Rollout{Mesh: mesh, Request: &r}
	r.AwaitRollout = func() error { return await(c.Command, r.Timeout, rollout.WaitingFor) }
	notes := newPrinter(c.ErrOrStderr())
	switch {
	case r.Action == install.Uninstall:
		if err := c.checkPolicies(ctx, mesh, notes); err != nil {
			return install.Result{}, err
		}
		defer showProgress(c.Command, func(context.Context) string { return "the agents to free their nodes, and the parts to stop" })()
	case r.Action == install.Install && !r.DryRun:
		r.Prepare = func() {
			changed, err := r.AdmitPods(ctx, mesh)
			if err != nil {
				notes.linef("%s namespace %s did not get the label %s=privileged: %v", notes.warn("Note:"), r.Namespace, install.PodSecurityLabel, err)
			} else if changed {
				notes.linef("Labelled namespace %s with %s=privileged.", r.Namespace, install.PodSecurityLabel)
			}
		}
	}
	return c.runner(ctx, r)
}

func (c *releaseCommand) checkPolicies(ctx context.Context, mesh *live.Mesh, p *printer) error {
	var breaks []string
	unenrolls, err := c.request.Unenrolls(ctx, mesh)
	if unenrolls {
		breaks, err = enroll.UninstallBreaks(ctx, mesh)
	}
	if err != nil && !c.force {
		return fmt.Errorf("looking for policies that protect pods (--force goes on without them): %w", err)
	}
	return refuseBreaks(p, breaks, c.force)
}
