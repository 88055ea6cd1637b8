package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sandbox"
)

// globals holds the flags that say which mesh a command addresses.
type globals struct {
	loading    *clientcmd.ClientConfigLoadingRules
	overrides  clientcmd.ConfigOverrides
	useSandbox bool
}

func newGlobals() *globals {
	return &globals{loading: clientcmd.NewDefaultClientConfigLoadingRules()}
}

func (g *globals) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&g.loading.ExplicitPath, "kubeconfig", "", "the kubeconfig file to use")
	flags.StringVar(&g.overrides.CurrentContext, "context", "", "the kubeconfig context to use")
	flags.StringVarP(&g.overrides.Context.Namespace, "namespace", "n", "", "the namespace of names that have none")
	flags.BoolVar(&g.useSandbox, "sandbox", false, "address the sandbox instead of a cluster (implied by $"+sandbox.EnvStateDir+")")
	// These fail only for a flag that does not exist.
	_ = root.RegisterFlagCompletionFunc("namespace", g.complete(live.Names(resource.Namespaces)))
	_ = root.RegisterFlagCompletionFunc("context", g.completeContexts)
}

// addAllNamespaces adds -A. The function that it returns gives the namespace
// that the command covers, or "" for all.
func (g *globals) addAllNamespaces(cmd *cobra.Command) func() string {
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "cover every namespace")
	return func() string {
		if *all {
			return ""
		}
		return g.namespace()
	}
}

// mesh returns the running mesh that the command addresses.
func (g *globals) mesh(ctx context.Context) (*live.Mesh, error) {
	if sb := g.sandbox(); sb != nil {
		return live.InSandbox(ctx, sb)
	}
	if _, err := g.kubeconfig().ClientConfig(); clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured: give --kubeconfig, or --sandbox for the sandbox on this machine")
	} else if err != nil {
		return nil, fmt.Errorf("finding the cluster (see --kubeconfig, --context and --sandbox): %w", err)
	}
	return live.InCluster(g.loading.ExplicitPath, g.overrides.CurrentContext)
}

// view returns that mesh, and what its proxies should hold.
func (g *globals) view(ctx context.Context) (*explain.View, error) {
	m, err := g.mesh(ctx)
	if err != nil {
		return nil, err
	}
	return explain.Observe(ctx, m)
}

// exactView is view for a command whose answer would be wrong with guessed settings. It also asks an agent who is enrolled.
func (g *globals) exactView(ctx context.Context) (*explain.View, error) {
	v, err := g.view(ctx)
	if err != nil {
		return nil, err
	}
	if v.Guessed != nil {
		return nil, fmt.Errorf("reading the mesh's settings: %w", v.Guessed)
	}
	ready := slices.DeleteFunc(slices.Clone(v.Parts.Agents), func(in live.Instance) bool { return !in.Ready })
	v.Memberships = live.MembershipsOf(live.Ask(ctx, ready[:min(len(ready), 1)], v.Mesh.AgentStatus))
	return v, nil
}

// sandbox returns the sandbox that the command addresses, or nil for a cluster.
func (g *globals) sandbox() *sandbox.Sandbox {
	if !g.useSandbox && os.Getenv(sandbox.EnvStateDir) == "" {
		return nil
	}
	return sandbox.Open(sandbox.DefaultStateDir())
}

func (g *globals) kubeconfig() clientcmd.ClientConfig {
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(g.loading, &g.overrides)
}

// namespace returns -n, or else the kubeconfig context's namespace when a
// cluster is addressed, or else "default".
func (g *globals) namespace() string {
	if name := g.overrides.Context.Namespace; name != "" {
		return name
	}
	if g.sandbox() == nil {
		if name, _, err := g.kubeconfig().Namespace(); err == nil {
			return name
		}
	}
	return "default"
}
