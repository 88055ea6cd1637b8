// Command ambient-proxy is the node proxy. It takes its settings from the
// environment, as ztunnel does.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/ambientd/ambientd/internal/proxy"
	"github.com/ambientd/ambientd/internal/proxyenv"
	"github.com/ambientd/ambientd/internal/telemetry"
	"github.com/ambientd/ambientd/internal/version"
)

const usage = `Usage: ambient-proxy [proxy | version | help]

The node proxy of ambientd. Its settings are environment variables: see docs/proxy.md.
`

func main() {
	command := "proxy"
	if len(os.Args) > 1 {
		command = os.Args[1]
	}
	switch command {
	case "proxy": // ztunnel's chart adds a second word, which means nothing
		if err := run(); err != nil {
			fmt.Fprintln(os.Stderr, "ambient-proxy:", err)
			os.Exit(1)
		}
	case "version", "--version":
		fmt.Println(version.String())
	case "help", "--help", "-h":
		fmt.Print(usage)
	default:
		fmt.Fprintf(os.Stderr, "ambient-proxy: unknown command %q\n\n%s", command, usage)
		os.Exit(2)
	}
}

func run() error {
	config, err := proxyenv.Parse(os.Environ())
	if err != nil {
		return err
	}
	logs, err := telemetry.OpenLogs(os.Stdout, config.Log)
	if err != nil {
		return err
	}
	defer logs.Close()
	log := logs.Logger("proxy")
	log.Info("starting", "version", version.String(), "workers", config.Workers)
	for _, warning := range config.Warnings {
		log.Warn(warning)
	}
	// A worker keeps its processor while it has traffic, so handshakes and the
	// control plane need others.
	runtime.GOMAXPROCS(config.Workers + min(config.Workers, max(runtime.GOMAXPROCS(0)/2, 1)))

	p, err := proxy.New(config, logs)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return p.Run(ctx)
}
