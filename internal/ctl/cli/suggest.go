package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/ctl/suggest"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
)

func newSuggestCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "suggest", Short: "Print the policies that allow a namespace's recorded flows, and no others", Args: cobra.NoArgs,
		Long: `Print the PeerAuthentications, AuthorizationPolicies and ServiceEntries that allow
a namespace's recorded flows, and no others. It changes nothing. The objects are in
the order in which they can be applied under traffic.

It then replays the flows against them. If one would break all the same, because
of an object that exists, it says so and exits with status 2.`,
		Example: `  ambientctl suggest -n shop > shop.yaml
  kubectl apply -f shop.yaml`,
	}
	modes := []string{"restrict", "audit", "ignore"}
	egress := cmd.Flags().String("egress", modes[0], "the `mode` to give the namespace's egress: restrict, audit, or ignore to write nothing about it")
	_ = cmd.RegisterFlagCompletionFunc("egress", cobra.FixedCompletions(modes, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !slices.Contains(modes, *egress) {
			return fmt.Errorf("--egress %q is not restrict, audit or ignore", *egress)
		}
		ctx, options := cmd.Context(), suggest.Options{Namespace: g.namespace(), Egress: strings.TrimPrefix(*egress, "ignore"), Now: time.Now()}
		v, err := g.exactView(ctx)
		if err != nil {
			return err
		}
		if options.Egress != "" && slices.ContainsFunc(v.Parts.Controls, func(in live.Instance) bool { return in.Istio }) {
			fmt.Fprintln(cmd.ErrOrStderr(), "ambientctl: istiod cannot restrict egress, so nothing is written about it")
			options.Egress = ""
		}
		record, err := traffic.ReadRecord(ctx, v.Mesh, options.Namespace, 0)
		if err != nil {
			return err
		}
		text, err := suggest.Write(v.World, record, options)
		if err != nil {
			return err
		}
		if _, err := io.WriteString(cmd.OutOrStdout(), text); err != nil {
			return err
		}
		proposed, err := loadManifests(ctx, []string{"-"}, strings.NewReader(text), options.Namespace)
		if err != nil {
			return err
		}
		replay, err := suggest.Against(v.World, proposed, record.Flows)
		if err != nil || len(replay.Breaks) == 0 {
			return err
		}
		printReplay(newPrinter(cmd.ErrOrStderr()), replay, false)
		return exitNo
	}
	return cmd
}
