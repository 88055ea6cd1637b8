package cli

import (
	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/sandbox/demo"
)

func newDemoCommand() *cobra.Command {
	var options demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch a namespace join the mesh, on this machine",
		Long: `Start two nodes in a sandbox, send a request between them, label the namespace,
and send it again. The demo needs only Linux and leaves nothing behind.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			options.Out = cmd.OutOrStdout()
			return demo.Run(cmd.Context(), options)
		},
	}
	addMeshChoiceFlags(cmd, &options.Backend, &options.Proxy)
	return cmd
}
