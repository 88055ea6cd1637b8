package cli

import (
	"fmt"
	"io"
	"net/netip"
	"path/filepath"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/sandbox"
)

func newSandboxUpCommand() *cobra.Command {
	var config sandbox.Config
	cmd := &cobra.Command{
		Use:   "up -f DIR",
		Short: "Start the sandbox, and return when every pod is ready",
		Long: `Start one node for each spec.nodeName and one network namespace for each Pod in
DIR. The sandbox keeps running, and follows edits to DIR, until "sandbox down".`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config.StateDir = sandbox.DefaultStateDir()
			config.Progress = func(step string) { fmt.Fprintln(cmd.ErrOrStderr(), step) }
			sb, err := sandbox.Up(cmd.Context(), config)
			if err != nil {
				return err
			}
			info, err := sb.Info(cmd.Context())
			if err != nil {
				return err
			}
			fmt.Fprintf(cmd.ErrOrStderr(), "The sandbox is up. Its logs are in %s.\n\n", filepath.Dir(info.Control.Log))
			return printPods(cmd.OutOrStdout(), info.Pods)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&config.Manifests, "filename", "f", "", "the directory of Kubernetes manifests")
	addMeshChoiceFlags(cmd, &config.Backend, &config.Proxy)
	flags.StringArrayVar(&config.Proxy.Env, "proxy-env", nil, "KEY=VALUE for the proxy's environment; may be repeated")
	flags.StringArrayVar(&config.Agent.Args, "agent-arg", nil, "a further argument for the agent; may be repeated")
	flags.StringArrayVar(&config.Control.Args, "control-arg", nil, "a further argument for control; may be repeated")
	cobra.CheckErr(cmd.MarkFlagRequired("filename"))
	cobra.CheckErr(cmd.MarkFlagDirname("filename"))
	return cmd
}

func addMeshChoiceFlags(cmd *cobra.Command, backend *string, proxy *sandbox.Program) {
	cmd.Flags().StringVar(backend, "backend", "", "how the agent captures traffic: nftables, or ebpf as root (default: the agent's choice)")
	cmd.Flags().StringVar(&proxy.Path, "proxy", "", "another ZDS proxy, such as ztunnel, to run in place of ambient-proxy")
}

func printPods(w io.Writer, pods []sandbox.Pod) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "POD\tNODE\tENROLLED\tADDRESSES")
	for _, pod := range pods {
		fmt.Fprintf(table, "%s\t%s\t%t\t%s\n", pod.Name, pod.Node, pod.Enrolled, joinAddrs(pod.IPs))
	}
	return table.Flush()
}

func joinAddrs(ips []netip.Addr) string {
	texts := make([]string, len(ips))
	for i, ip := range ips {
		texts[i] = ip.String()
	}
	return strings.Join(texts, ",")
}
