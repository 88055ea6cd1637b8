package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

func newExplainCommand(g *globals) *cobra.Command {
	var paths []string
	var meshConfig, expect string
	var probing bool
	var hold time.Duration
	cmd := &cobra.Command{
		Use:   "explain SOURCE DESTINATION[:PORT]",
		Short: "Show the path of a connection, and the policy that decides it",
		Long: `Show the path that a connection takes, and the policy and rule that decide it.

Each end is [NAMESPACE/]NAME, a hostname or an address. For a source a name means
a pod first, and for a destination a service first; pod/NAMESPACE/NAME and
svc/NAMESPACE/NAME choose. The port can be left out if only one is declared,
and PORT/udp asks about UDP.`,
		Example: `  ambientctl explain shop/web shop/db:5432
  ambientctl explain shop/web shop/db:5432 --probe
  ambientctl explain -f manifests/ 203.0.113.9 shop/db:5432 --expect deny
  helm template shop ./chart | ambientctl explain -f - -n shop web db --expect allow`,
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: g.complete(live.Names(resource.Pods), live.Names(resource.Services)),
	}
	out := addOutputFlag(cmd)
	flags := cmd.Flags()
	flags.StringArrayVarP(&paths, "filename", "f", nil, "read the manifests at each such `path` (a directory, a file or -), and no cluster; labels decide who is enrolled")
	flags.StringVar(&meshConfig, "mesh-config", "", "with -f, an Istio mesh configuration `file`")
	flags.StringVar(&expect, "expect", "", "exit with status 2 unless the `verdict` is this: allow or deny")
	flags.BoolVar(&probing, "probe", false, "also make the connection, with no data, and exit with status 2 if it disagrees")
	flags.DurationVar(&hold, "probe-hold", 2*time.Second, "how long a probe must stay open, if the server is silent, to count as let through")
	cmd.MarkFlagsMutuallyExclusive("filename", "probe")
	_ = cmd.RegisterFlagCompletionFunc("expect", cobra.FixedCompletions([]string{"allow", "deny"}, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var result *explain.Explanation
		var err error
		switch {
		case flags.Changed("expect") && expect != "allow" && expect != "deny":
			err = fmt.Errorf("--expect %q is not allow or deny", expect)
		case hold <= 0:
			err = errors.New("--probe-hold must be more than 0")
		case flags.Changed("filename"):
			result, err = explainManifests(cmd.Context(), paths, cmd.InOrStdin(), meshConfig, args, g)
		case meshConfig != "":
			err = errors.New("--mesh-config needs -f: a running mesh has its own settings")
		default:
			result, err = explainRunning(cmd.Context(), g, args, probing, hold)
		}
		// A probe that cannot be made leaves the explanation standing.
		if result != nil {
			err = cmp.Or(out.print(cmd, result, func(p *printer) { printExplanation(p, result) }), err)
		}
		if err != nil {
			return err
		}
		if objection := result.Objection(explain.Verdict(expect)); objection != "" {
			return refusal(objection)
		}
		return nil
	}
	return cmd
}

func explainRunning(ctx context.Context, g *globals, args []string, probing bool, hold time.Duration) (*explain.Explanation, error) {
	v, err := g.view(ctx)
	if err != nil {
		return nil, err
	}
	e, err := v.ExplainRunning(ctx, args[0], args[1], g.namespace())
	if err == nil && probing {
		err = v.Probe(ctx, e, hold)
	}
	return e, err
}
