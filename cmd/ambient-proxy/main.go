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

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/proxy"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/proxy/vm"
	"github.com/ambientd/ambientd/internal/sys/heaptrim"
	"github.com/ambientd/ambientd/internal/sys/version"
)

const usage = `Usage: ambient-proxy [proxy | vm [DIR] | vm-leave | version | help]

The node proxy of ambientd. Its settings are environment variables: see docs/reference.md.

  vm [DIR]   serve this machine and capture its traffic, with the bundle in DIR (default /etc/ambientd)
  vm-leave   stop capturing this machine's traffic
`

func main() {
	command := "proxy"
	if len(os.Args) > 1 {
		command = os.Args[1]
	}
	var err error
	switch command {
	case "proxy": // ztunnel's chart adds a second word, which means nothing
		err = run(os.Environ(), nil)
	case "vm":
		err = runVM(os.Args[2:])
	case "vm-leave":
		err = vm.Release()
	case "version", "--version":
		fmt.Println(version.String())
	case "help", "--help", "-h":
		fmt.Print(usage)
	default:
		fmt.Fprintf(os.Stderr, "ambient-proxy: unknown command %q\n\n%s", command, usage)
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "ambient-proxy:", err)
		os.Exit(1)
	}
}

func runVM(args []string) error {
	dir := vm.DefaultDir
	if len(args) > 0 {
		dir = args[0]
	}
	machine, err := vm.Load(context.Background(), dir, os.Environ())
	if err != nil {
		return err
	}
	return run(machine.Environ, machine)
}

// run serves until a signal comes. machine is nil unless this is a VM.
func run(environ []string, machine *vm.Machine) error {
	config, err := env.Parse(environ)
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
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		heaptrim.Start(ctx)
		heaptrim.Run(ctx)
		return nil
	})
	if machine != nil {
		group.Go(func() error { return machine.Capture(ctx, p.HasCertificate, logs.Logger("vm")) })
	}
	group.Go(func() error { defer stop(); return p.Run(ctx) })
	return group.Wait()
}
