package cli

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// mountDelay is about the longest that kubelet takes to update a mounted Secret.
const mountDelay = 2 * time.Minute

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
			if err := findCA(ctx, g, controlNamespace, secret, &rotation); err != nil {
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

// findCA points a rotation at the CA that control uses.
func findCA(ctx context.Context, g *globals, namespace, pluggedIn string, rotation *ca.Rotation) error {
	if sb := g.sandbox(); sb != nil {
		info, err := sb.Info(ctx)
		if err != nil {
			return err
		}
		rotation.Store = ca.StateDir(info.ClusterState)
		return nil
	}
	client, err := kube.New(kube.Config{Kubeconfig: g.loading.ExplicitPath, Context: g.overrides.CurrentContext})
	if err != nil {
		return err
	}
	store := kubeca.Store{Cluster: client, Namespace: namespace, Secret: kubeca.SelfMadeSecret}
	if _, err := kube.Get(ctx, client, resource.Secrets, namespace, pluggedIn); err == nil {
		store.Secret, rotation.Settle = pluggedIn, mountDelay
	} else if !apierrors.IsNotFound(err) {
		return fmt.Errorf("look for Secret %s/%s: %w", namespace, pluggedIn, err)
	}
	rotation.Store = store
	rotation.Replicas = func(ctx context.Context) (names []string, err error) {
		pods, err := kube.List(ctx, client, resource.Pods, resource.Filter{Namespace: namespace, Labels: live.ControlSelector})
		for _, pod := range pods {
			if live.IsReady(pod) {
				names = append(names, pod.Name)
			}
		}
		return names, err
	}
	return nil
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
