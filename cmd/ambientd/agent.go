package main

import (
	"context"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/ambient"
	"github.com/ambientd/ambientd/internal/sys/heaptrim"
)

func newAgentCommand() *cobra.Command {
	var flags *agentFlags
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Run the node agent: capture the pods that belong in the mesh",
		Long: "Run the node agent. It captures the traffic of this node's pods that belong in the mesh, hands them to the\n" +
			"node's proxy, and repairs them when they drift. A flag outranks the environment variable in its brackets.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			args, err := flags.resolve(os.Getenv, slog.Default())
			if err != nil {
				return err
			}
			keepSmall()
			args.Metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
			server, err := ambient.NewServer(cmd.Context(), nil, flags.cniSocket, args)
			if err != nil {
				return err
			}
			ctx, stop := context.WithCancel(cmd.Context())
			var trimming sync.WaitGroup
			defer trimming.Wait()
			defer stop()
			trimming.Go(func() { heaptrim.Run(ctx) })
			return server.Run(ctx)
		},
	}
	flags = newAgentFlags(cmd.Flags())
	return cmd
}

// keepSmall trades speed that the agent does not need for memory on every node.
// Go keeps caches and a thread for each core, and the agent mostly waits.
func keepSmall() {
	runtime.MemProfileRate = 0
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 4))
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}
