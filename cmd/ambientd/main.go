// Command ambientd runs the mesh's node agent and its control plane.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/ambientd/ambientd/internal/sys/logsink"
	"github.com/ambientd/ambientd/internal/sys/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	stderr := logsink.New(os.Stderr)
	go stderr.Run(func(dropped uint64) {
		slog.Warn("lines were dropped because the log's reader is too slow", "lines", dropped)
	})
	err := newRoot(stderr).ExecuteContext(ctx)
	if err != nil {
		fmt.Fprintln(stderr, "ambientd:", err)
	}
	stderr.Close()
	if err != nil {
		os.Exit(1)
	}
}

func newRoot(logs io.Writer) *cobra.Command {
	var level, format string
	root := &cobra.Command{
		Use:               "ambientd",
		Short:             "The node agent and the control plane of an ambient service mesh",
		Version:           version.String(),
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRunE: func(*cobra.Command, []string) error {
			log, err := newLogger(logs, level, format)
			if err != nil {
				return err
			}
			slog.SetDefault(log)
			klog.SetSlogLogger(log)
			return nil
		},
	}
	root.PersistentFlags().StringVar(&level, "log-level", "info", "debug, info, warn or error")
	root.PersistentFlags().StringVar(&format, "log-format", "text", "text or json")
	root.AddCommand(newControlCommand(), newAgentCommand(), newStatusCommand(), newPreparedCommand(), newCleanupCommand(), newRetireCommand(), newProbeCommand(), newClashesCommand(), newKernelCommand())
	return root
}

func newLogger(out io.Writer, levelName, format string) (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(levelName)) != nil {
		return nil, fmt.Errorf("--log-level %q is not debug, info, warn or error", levelName)
	}
	options := &slog.HandlerOptions{Level: level}
	switch format {
	case "text":
		return slog.New(slog.NewTextHandler(out, options)), nil
	case "json":
		return slog.New(slog.NewJSONHandler(out, options)), nil
	}
	return nil, fmt.Errorf("--log-format %q is not text or json", format)
}
