package cli

import (
	"os/signal"
	"syscall"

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
			// A reader that stops early, such as head, must not keep the demo from clearing up.
			signal.Ignore(syscall.SIGPIPE)
			options.Out = cmd.OutOrStdout()
			options.Color = wantsColor(options.Out)
			return demo.Run(cmd.Context(), options)
		},
	}
	addMeshChoiceFlags(cmd, &options.Backend, &options.Proxy)
	return cmd
}
