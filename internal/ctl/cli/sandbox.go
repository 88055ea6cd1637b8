package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/sandbox"
)

func newSandboxCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sandbox",
		Short: "Run a mesh on this machine, without Kubernetes",
		Long: `The sandbox runs the real agent, CNI plugin, proxy and control on nodes and pods
that are made of network namespaces. A directory of manifests stands in for the
API server. Its state lives in $AMBIENTD_SANDBOX, or else in a directory of your
own under $TMPDIR.`,
		Example: `  ambientctl sandbox up -f examples/shop
  ambientctl sandbox exec shop/db -- python3 -m http.server 8080 &
  ambientctl sandbox exec shop/web -- curl db:8080
  ambientctl sandbox down`,
		// Without these, a mistyped subcommand would print the help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentPreRun = func(*cobra.Command, []string) { g.useSandbox = true }
	cmd.AddCommand(
		newSandboxUpCommand(),
		newSandboxExecCommand(g),
		newSandboxRestartCommand(g),
		&cobra.Command{
			Use:   "down",
			Short: "End every process in the sandbox and remove its files",
			Args:  cobra.NoArgs,
			RunE:  func(cmd *cobra.Command, _ []string) error { return g.sandbox().Down(cmd.Context()) },
		},
		&cobra.Command{
			Use:    "supervise",
			Hidden: true,
			Args:   cobra.NoArgs,
			RunE:   func(cmd *cobra.Command, _ []string) error { return sandbox.Supervise(cmd.Context()) },
		},
	)
	return cmd
}

func newSandboxRestartCommand(g *globals) *cobra.Command {
	var options sandbox.RestartOptions
	cmd := &cobra.Command{
		Use:   "restart agent|proxy|control",
		Short: "Restart a part of the mesh on every node",
		Long: `Restart a part on each node in turn, as a rolling upgrade does. A new proxy starts
beside the old one, which gets SIGTERM once the new one is ready. The agent and
control get SIGTERM and are then started again.`,
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		ValidArgs: []string{string(sandbox.Agent), string(sandbox.Proxy), string(sandbox.Control)},
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := g.sandbox().Restart(cmd.Context(), sandbox.Part(args[0]), options); err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), args[0], "restarted")
			return nil
		},
	}
	cmd.Flags().BoolVar(&options.Kill, "kill", false, "end the old process with SIGKILL before the new one starts")
	cmd.Flags().StringVar(&options.Node, "node", "", "restart on this node only")
	return cmd
}
