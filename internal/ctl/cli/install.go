package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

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
}

func newInstallCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Install, "Install the mesh in a cluster",
		`Install the embedded chart as a Helm release, in istio-system unless -n is given.
The platform and the preset follow from the nodes and from the parts of Istio
that run. Values that you give overrule them.`)
	c.addValueFlags()
	return c.Command
}

func newUpgradeCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Upgrade, "Upgrade the mesh, or change its settings",
		"Move the release to the embedded chart. Values that were set earlier stay.")
	c.addValueFlags()
	c.Flags().BoolVar(&c.request.ResetValues, "reset-values", false, "forget the values that were set or detected earlier")
	return c.Command
}

func newUninstallCommand(g *globals, runner install.Runner) *cobra.Command {
	c := newReleaseCommand(g, runner, install.Uninstall, "Take every pod out of the mesh, and remove the mesh",
		`The agents first take their pods out of the mesh. The pods keep running, and talk
in plaintext from then on. The root certificate and your policies stay.`)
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
	flags.StringVar(&c.revision, "revision", "", "the Istio revision to work with")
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
	stop := showProgress(c.Command, func(ctx context.Context) string {
		parts, err := mesh.Parts(ctx)
		if err != nil {
			return "the " + string(r.Action)
		}
		return fmt.Sprintf("the %s (ready: agents %s, proxies %s, control %s)", r.Action, readyShare(parts.Agents), readyShare(parts.Proxies), readyShare(parts.Controls))
	})
	result, err := c.runner(ctx, *r)
	stop()
	if errors.Is(err, context.DeadlineExceeded) {
		return refusal(fmt.Sprintf("gave up after %s; \"ambientctl doctor\" may tell why:\n%v", r.Timeout, err))
	} else if err != nil {
		return err
	}
	return c.out.print(c.Command, result, func(p *printer) {
		text := result.Manifest
		if !r.DryRun {
			p.linef("Release %s in %s is %s.", result.Release, result.Namespace, p.good(result.Status))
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

func readyShare(instances []live.Instance) string {
	return fmt.Sprintf("%d/%d", live.CountReady(instances), len(instances))
}
