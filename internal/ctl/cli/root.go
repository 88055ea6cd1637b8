// Package cli is ambientctl, with one file for each command.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/install"
	"github.com/ambientd/ambientd/internal/sys/version"
)

func newRootCommand(helm install.Runner) *cobra.Command {
	g := newGlobals()
	root := &cobra.Command{
		Use:   "ambientctl",
		Short: "Run and inspect an ambientd mesh",
		Long: `ambientctl runs and inspects an ambientd mesh.

It addresses the cluster of your kubeconfig, as kubectl does. With --sandbox, or
with AMBIENTD_SANDBOX set, it addresses the sandbox on this machine instead.

The exit status is 0 for success, 1 if a command could not do its work, and 2 if
it did and the answer is no: a fault found, an expectation missed, a timeout.`,
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w\nSee \"%s --help\"", err, cmd.CommandPath())
	})
	root.PersistentPreRun = func(cmd *cobra.Command, _ []string) {
		if g.sandbox() != nil && g.loading.ExplicitPath+g.overrides.CurrentContext != "" {
			fmt.Fprintln(cmd.ErrOrStderr(), "ambientctl: --kubeconfig and --context have no effect, since the sandbox is addressed")
		}
	}
	g.addFlags(root)
	root.AddCommand(
		newAuditCommand(g),
		newCACommand(g),
		newFlowsCommand(g),
		newSuggestCommand(g),
		newDemoCommand(),
		newDoctorCommand(g),
		newGraphCommand(g),
		newInstallCommand(g, helm),
		newEnrollCommand(g),
		newExplainCommand(g),
		newSandboxCommand(g),
		newStatusCommand(g),
		newUnenrollCommand(g),
		newWaitCommand(g),
		newTopCommand(g),
		newUninstallCommand(g, helm),
		newUpgradeCommand(g, helm),
		newVersionCommand(),
		newVMCommand(g),
	)
	showUsageForBadArguments(root)
	return root
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: `Print ambientctl's version; "status" shows the mesh's`, Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), version.String()) },
	}
}

func showUsageForBadArguments(parent *cobra.Command) {
	for _, child := range parent.Commands() {
		showUsageForBadArguments(child)
		if check := child.Args; check != nil {
			child.Args = func(cmd *cobra.Command, args []string) error {
				if err := check(cmd, args); err != nil {
					return fmt.Errorf("%w\nUsage: %s", err, cmd.UseLine())
				}
				return nil
			}
		}
	}
}

// exitStatus is the error of a command that has said all that it has to say,
// and only wants to exit with this status.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// exitNo is the status of a command that did its work, and whose answer is no:
// a fault found, an expectation missed, a wait that timed out. Status 1 means
// that it could not do its work.
const exitNo exitStatus = 2

// refusal is exitNo with a message.
type refusal string

func (r refusal) Error() string { return string(r) }

// Main runs ambientctl and returns its exit status. SIGINT, SIGTERM and SIGHUP
// cancel the command's context.
func Main(args []string, helm install.Runner) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	root := newRootCommand(helm)
	root.SetArgs(args)
	err := root.ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		fmt.Fprintln(os.Stderr, "ambientctl: interrupted")
		return 128 + int(syscall.SIGINT)
	}
	// An error can quote a file's name, or what a server answered.
	for line := range strings.SplitSeq("ambientctl: "+err.Error(), "\n") {
		fmt.Fprintln(os.Stderr, printable(line))
	}
	if _, ok := errors.AsType[refusal](err); ok {
		return int(exitNo)
	}
	return 1
}
