package cli

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// completionTimeout keeps an unreachable cluster from freezing the shell.
const completionTimeout = 3 * time.Second

// complete offers the objects of a kind, as NAME or NAMESPACE/NAME.
func complete[T resource.Object](g *globals, kind resource.Kind[T]) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		mesh, err := g.mesh(ctx)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		objects, _ := kube.List(ctx, mesh.Cluster, kind, resource.Filter{}) // Then there is nothing to offer.
		for _, o := range objects {
			if o.GetNamespace() == "" {
				names = append(names, o.GetName())
			} else {
				names = append(names, o.GetNamespace()+"/"+o.GetName())
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

// completeAny offers what any of the functions does.
func completeAny(functions ...cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (all []string, _ cobra.ShellCompDirective) {
		for _, f := range functions {
			names, _ := f(cmd, args, typed)
			all = append(all, names...)
		}
		slices.Sort(all)
		return slices.Compact(all), cobra.ShellCompDirectiveNoFileComp
	}
}

func (g *globals) completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	config, _ := g.kubeconfig().RawConfig() // Then there is nothing to offer.
	return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
}
