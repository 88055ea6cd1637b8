package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/sandbox"
)

func newSandboxExecCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "exec NAMESPACE/POD -- COMMAND [ARG...]",
		Short: "Run one of this machine's programs in a pod's network",
		Long: `Run a program in the network of a pod, with your environment, working directory,
standard input and output. Signals are passed on, and its exit status is returned.

In place of a pod, node/NAME is a node, proxy/NODE is the pod of that node's
proxy, and control is the network between the nodes.`,
		Example: `  ambientctl sandbox exec shop/web -- curl db:8080
  ambientctl sandbox exec node/node-1 -- tcpdump -i eth0
  ambientctl sandbox exec proxy/node-1 -- curl localhost:15000/config_dump`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 || cmd.ArgsLenAtDash() > 1 || cmd.ArgsLenAtDash() == 0 {
				return fmt.Errorf("usage: %s", cmd.UseLine())
			}
			return nil
		},
		DisableFlagsInUseLine: true,
		ValidArgsFunction: func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			info, err := sandbox.Open(sandbox.DefaultStateDir()).Info(cmd.Context())
			if err != nil || len(args) > 0 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return info.Targets(), cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			target := args[0]
			if !strings.Contains(target, "/") && (target != "control" || cmd.Flags().Changed("namespace")) {
				target = g.namespace() + "/" + target
			}
			// Signals are for the program, which may choose to outlive them.
			return execIn(context.WithoutCancel(cmd.Context()), g.sandbox(), target, args[1:])
		},
	}
}

func execIn(ctx context.Context, sb *sandbox.Sandbox, target string, args []string) error {
	signals := make(chan os.Signal, 16)
	defer close(signals)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH)
	defer signal.Stop(signals)

	running, err := sb.Start(ctx, target, sandbox.Command{Args: args, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr})
	if _, ok := errors.AsType[*exec.Error](err); ok {
		// These are the statuses that a shell gives.
		fmt.Fprintln(os.Stderr, "ambientctl:", err)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return exitStatus(127)
		}
		return exitStatus(126)
	} else if err != nil {
		return err
	}

	go func() {
		for sig := range signals {
			// If the supervisor is gone, Wait says so.
			_ = running.Signal(sig.(syscall.Signal))
		}
	}()
	status, err := running.Wait()
	if err != nil {
		return err
	}
	return exitStatus(status)
}
