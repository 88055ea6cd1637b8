package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/distribution"
)

func newWaitCommand(g *globals) *cobra.Command {
	w := new(distribution.Wait)
	cmd := &cobra.Command{
		Use:   "wait KIND [NAMESPACE/]NAME",
		Short: "Wait until the proxies hold an object's present version, or have dropped it",
		Long: `Wait until the proxies hold what an object now says, or with --for=delete, until
it is gone from the API and from them. It reads each proxy's own state.

KIND is AuthorizationPolicy, PeerAuthentication, Service, ServiceEntry, Pod or
WorkloadEntry, in any of kubectl's spellings.`,
		Example: `  ambientctl wait --for=distribution authorizationpolicy shop/db
  ambientctl wait --for=delete svc/db -n shop --threshold 0.9`,
		Args: cobra.RangeArgs(1, 2),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) (kinds []string, _ cobra.ShellCompDirective) {
			for _, kind := range distribution.Kinds() {
				if len(args) == 0 {
					kinds = append(kinds, strings.ToLower(kind.String()))
				} else if len(args) == 1 && kind.IsCalled(args[0]) {
					return g.complete(kind.Names)(cmd, args, typed)
				}
			}
			return kinds, cobra.ShellCompDirectiveNoFileComp
		},
	}
	out := addOutputFlag(cmd)
	condition := cmd.Flags().String("for", "distribution", "the `condition`: distribution or delete")
	timeout := cmd.Flags().Duration("timeout", 30*time.Second, "how long to wait, or 0 for ever")
	cmd.Flags().Float64Var(&w.Threshold, "threshold", 1, "the `share` of proxies that is enough, above 0 and at most 1")
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{"distribution", "delete"}, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		w.Deletion = *condition == "delete"
		if !w.Deletion && *condition != "distribution" {
			return fmt.Errorf("--for %q is not distribution or delete", *condition)
		}
		if !(w.Threshold > 0 && w.Threshold <= 1) {
			return fmt.Errorf("--threshold %v is not above 0 and at most 1", w.Threshold)
		}
		if err := w.Parse(strings.Join(args, "/"), g.namespace()); err != nil {
			return err
		}
		m, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		if err := await(cmd, *timeout, func(ctx context.Context) (string, error) { return w.WaitingFor(ctx, m) }); err != nil {
			return err
		}
		if w.Refused {
			return refusal(fmt.Sprintf("%s is not accepted: %s", w, printable(w.Note)))
		}
		return out.print(cmd, w, func(p *printer) {
			if w.Note != "" {
				p.linef("%s %s", p.warn("Note:"), w.Note)
			}
			if w.Deletion {
				p.linef("%s is gone from %d of %d proxies.", w, w.Current, w.Proxies)
			} else {
				p.linef("%s has reached %d of %d proxies.", w, w.Current, w.Proxies)
			}
		})
	}
	return cmd
}
