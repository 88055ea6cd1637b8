package cli

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/kube"
)

// completionTimeout keeps an unreachable cluster from freezing the shell.
const completionTimeout = 3 * time.Second

// complete offers the names that any of the lists has. Each comes from live.Names.
func (g *globals) complete(lists ...func(context.Context, *kube.Client) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		if mesh, err := g.mesh(ctx); err == nil {
			for _, list := range lists {
				names = append(names, list(ctx, mesh.Cluster)...)
			}
		}
		slices.Sort(names)
		return slices.Compact(names), cobra.ShellCompDirectiveNoFileComp
	}
}

func (g *globals) completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	config, _ := g.kubeconfig().RawConfig() // Then there is nothing to offer.
	return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
}
