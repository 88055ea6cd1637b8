package cli

import (
	"errors"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/traffic"
)

func newGraphCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "graph", Short: "Draw who talks to whom, as SVG or DOT", Args: cobra.NoArgs}
	scope := g.addAllNamespaces(cmd)
	kinds := []string{"svg", "dot", "json", "yaml"}
	kind := cmd.Flags().StringP("output", "o", "svg", "svg, dot, json or yaml")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(kinds, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !slices.Contains(kinds, *kind) {
			return errors.New("--output must be svg, dot, json or yaml")
		}
		mesh, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		now, missing, err := traffic.Read(cmd.Context(), mesh, scope())
		if err != nil {
			return err
		}
		warnOfMissing(cmd, missing)
		flows := traffic.Flows(nil, now, 0, scope())
		switch out := format(*kind); out {
		case "svg":
			_, err = io.WriteString(cmd.OutOrStdout(), traffic.SVG(flows))
		case "dot":
			_, err = io.WriteString(cmd.OutOrStdout(), traffic.DOT(flows))
		default:
			err = out.print(cmd, flows, nil)
		}
		return err
	}
	return cmd
}
