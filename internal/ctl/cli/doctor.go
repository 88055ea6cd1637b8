package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/version"
)

func newDoctorCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a cluster before or after installing, and name the remedies",
		Long: `Check the nodes, the primary CNI, sidecars, the mesh's parts, certificates and
versions. The exit status is 2 for a fault, and 0 if there are only warnings.

Before the mesh is installed, only --image can show what a node's kernel can do.
It runs a short-lived pod in kube-system, or in the namespace that -n gives.
With --sandbox and none running, doctor tries this machine in a throw-away one.`,
		Args: cobra.NoArgs,
	}
	var trial live.KernelTrial
	out, flags := addOutputFlag(cmd), cmd.Flags()
	bundle := flags.String("bundle", "", "also write a support archive (tar.gz), without keys or tokens, to this new `file`")
	flags.StringVar(&trial.Image, "image", "", "try each kind of kernel, in a pod that runs this ambientd `image`")
	flags.StringArrayVar(&trial.PullSecrets, "image-pull-secret", nil, "a `Secret` with which to pull that image")
	flags.DurationVar(&trial.Timeout, "timeout", 2*time.Minute, "how long to wait for such a pod")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx := cmd.Context()
		if trial.Image != "" && g.sandbox() != nil {
			return errors.New("--image is for clusters: the sandbox's agents have tried this machine's kernel")
		}
		mesh, err := g.mesh(ctx)
		if errors.Is(err, sandbox.ErrNotRunning) {
			fmt.Fprintln(cmd.ErrOrStderr(), "No sandbox is running, so this tries the machine in a throw-away one.")
			var remove func()
			mesh, remove, err = throwAwaySandbox(ctx)
			if err == nil {
				defer remove()
			}
		}
		if err != nil {
			return err
		}
		trial.Namespace = cmp.Or(g.overrides.Context.Namespace, "kube-system")
		if *bundle == "" {
			return examine(cmd, out, mesh, trial, nil)
		}
		file, err := os.OpenFile(*bundle, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return fmt.Errorf("creating the bundle: %w", err)
		}
		outcome := examine(cmd, out, mesh, trial, health.NewBundle(file))
		if err := file.Close(); err != nil || outcome != nil && !errors.Is(outcome, exitNo) {
			return errors.Join(cmp.Or(err, outcome), os.Remove(*bundle))
		}
		fmt.Fprintln(cmd.ErrOrStderr(), "Wrote", *bundle)
		return outcome
	}
	return cmd
}

// examine prints the checks, and fills the bundle unless it is nil.
func examine(cmd *cobra.Command, out *format, mesh *live.Mesh, trial live.KernelTrial, bundle *health.Bundle) error {
	ctx := cmd.Context()
	facts, err := health.Gather(ctx, mesh, version.String(), bundle)
	if err != nil {
		return err
	}
	if trial.Image != "" {
		stop := showProgress(cmd, func(context.Context) string { return "the pods that try the kernels" })
		facts.TryKernels(ctx, mesh, trial)
		stop()
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	checks := health.Examine(facts)
	if err := out.print(cmd, checks, func(p *printer) { printChecks(p, checks) }); err != nil {
		return err
	}
	if bundle != nil {
		defer showProgress(cmd, func(context.Context) string { return "the parts' logs and metrics" })()
		if err := bundle.Finish(ctx, mesh, facts); err != nil {
			return fmt.Errorf("writing the bundle: %w", err)
		}
	}
	if slices.ContainsFunc(checks, health.Check.HasFault) {
		return exitNo
	}
	return nil
}

// throwAwaySandbox starts one enrolled pod, which takes all that the sandbox needs of a machine.
func throwAwaySandbox(ctx context.Context) (mesh *live.Mesh, remove func(), err error) {
	const pod = `{apiVersion: v1, kind: Pod, metadata: {name: trial, labels: {istio.io/dataplane-mode: ambient}}, spec: {nodeName: this-machine}}`
	dir, err := os.MkdirTemp("", "ambientd-doctor-")
	if err != nil {
		return nil, nil, err
	}
	config := sandbox.Config{Manifests: dir, StateDir: filepath.Join(dir, ".state"), Attached: true}
	sb := sandbox.Open(config.StateDir)
	remove = func() {
		_ = sb.Down(context.WithoutCancel(ctx)) // It ends with this process anyway.
		os.RemoveAll(dir)
	}
	err = os.WriteFile(filepath.Join(dir, "pod.yaml"), []byte(pod), 0o600)
	var running *sandbox.Sandbox
	if err == nil {
		running, err = sandbox.Up(ctx, config)
	}
	if err == nil {
		sb = running
		mesh, err = live.InSandbox(ctx, sb)
	}
	if err != nil {
		remove()
		return nil, nil, refusal("this machine cannot run the sandbox: " + err.Error())
	}
	return mesh, remove, nil
}

func printChecks(p *printer, checks []health.Check) {
	for _, check := range checks {
		seen := strings.Join(check.Seen, "; ")
		switch {
		case len(check.Findings) == 0 && seen == "":
			p.linef("%s     %s", p.good("ok"), check.Name)
		case len(check.Findings) == 0:
			p.linef("%s     %s: %s", p.good("ok"), check.Name, seen)
		case seen != "":
			p.linef("note   %s: %s", check.Name, seen)
		}
		for i, finding := range check.Findings {
			if i == screenful {
				p.linef("       and %d more (see -o yaml)", len(check.Findings)-i)
				break
			}
			mark := p.warn("warn ")
			if finding.Fault {
				mark = p.bad("FAULT")
			}
			p.linef("%s  %s: %s", mark, check.Name, finding.Problem)
			p.linef("       %s", finding.Remedy)
		}
	}
}
