package cli

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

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

// restConfig returns the way to the cluster's API server.
func (g *globals) restConfig() (*rest.Config, error) { //nolint:unused // For the commands that address a cluster.
	config, err := g.kubeconfig().ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("finding the cluster (see --kubeconfig, --context and --sandbox): %w", err)
	}
	return config, nil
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
