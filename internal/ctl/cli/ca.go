package cli

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
)

func newCACommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "ca", Short: "Manage the mesh's certificate authority"}
	cmd.AddCommand(newRotateCommand(g))
	return cmd
}

func newRotateCommand(g *globals) *cobra.Command {
	var to, controlNamespace, secret string
	var timeout time.Duration
	var rotation ca.Rotation
	cmd := &cobra.Command{
		Use:   "rotate",
		Short: "Replace the root certificate, with no outage",
		Long: `Replace the root certificate in three steps: trust both roots, sign with the new
one, drop the old one. Each step waits until every proxy has taken it.

ambientd's proxies renew at once. ztunnel takes new roots only when it renews, so
with ztunnel a step can last half of a certificate's lifetime.

It is safe to stop at any time. Run the command again to resume.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			if timeout > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, timeout)
				defer cancel()
			}
			var err error
			if to != "" {
				if rotation.To, err = ca.ReadDir(to); err != nil {
					return err
				} else if rotation.To == nil {
					return fmt.Errorf("--to %s: there is no %s and no %s", to, ca.CertFile, ca.KeyFile)
				}
			}
			mesh, err := g.mesh(ctx)
			if err != nil {
				return err
			}
			if err := mesh.FindCA(ctx, controlNamespace, secret, &rotation); err != nil {
				return err
			}
			rotation.Progress = func(step ca.Step, waits []string) { printRotation(cmd.OutOrStdout(), step, waits) }
			if err := rotation.Run(ctx); err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), "The root is rotated. Certificates from the old one are refused.")
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&to, "to", "", "a `directory` with the new CA, in the layout of cacerts (default: make a new self-signed root)")
	flags.StringSliceVar(&rotation.Ignore, "ignore", nil, "do not wait for this `place`, as it is printed: node/NAME or vm/NAMESPACE/IP")
	flags.DurationVar(&timeout, "timeout", 0, "stop waiting after this long (default: never)")
	flags.StringVar(&controlNamespace, "control-namespace", "istio-system", "the `namespace` in which control runs")
	flags.StringVar(&secret, "ca-secret", kubeca.PluggedInSecret, "the `Secret` that control mounts for a CA of your own, if it exists")
	return cmd
}

func printRotation(out io.Writer, step ca.Step, waits []string) {
	const shown = 5
	if waits == nil {
		fmt.Fprintln(out, map[ca.Step]string{
			ca.StepTrust: "Step 1 of 3: trust both roots",
			ca.StepSign:  "Step 2 of 3: sign with the new root",
			ca.StepDrop:  "Step 3 of 3: drop the old root",
		}[step])
	}
	for _, wait := range waits[:min(len(waits), shown)] {
		fmt.Fprintln(out, "  waiting for", wait)
	}
	if len(waits) > shown {
		fmt.Fprintf(out, "  and for %d more\n", len(waits)-shown)
	}
}
