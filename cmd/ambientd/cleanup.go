package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/ambient"
)

func newCleanupCommand() *cobra.Command {
	var (
		flags    *agentFlags
		handBack bool
		timeout  time.Duration
	)
	cmd := &cobra.Command{
		Use:   "cleanup",
		Short: "Free a node that the agent has left",
		Long: "Free a node that the agent has left: remove the CNI plugin, the rules in every pod and the host's rules, and\n" +
			"the pods' annotations if the API can be reached. It takes the agent's settings, and is safe to repeat.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			args, err := flags.resolve(os.Getenv, slog.Default())
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			clean := ambient.Cleanup
			if handBack {
				clean = ambient.HandBack
			}
			result, err := clean(ctx, args)

			out := cmd.OutOrStdout()
			if err == nil || result != (ambient.CleanupResult{}) {
				fmt.Fprintf(out, "Pods freed: %d. Pods handed back to istio-cni: %d. Annotations removed: %d.\n",
					result.Freed, result.HandedBack, result.Unannotated)
			}
			if result.Legacy > 0 {
				fmt.Fprintf(out, "Pods that legacy iptables rules keep in the mesh until they restart: %d.\n", result.Legacy)
			}
			if result.APIError != nil {
				fmt.Fprintf(out, "Annotations were left on the pods: %v.\n", result.APIError)
			}
			return err
		},
	}
	flags = newAgentFlags(cmd.Flags())
	cmd.Flags().BoolVar(&handBack, "hand-back", false, "leave the pods to istio-cni: keep the annotations, and remove our rules only where it has written its own")
	cmd.Flags().DurationVar(&timeout, "timeout", time.Minute, "how long to wait for the API server, or for istio-cni")
	return cmd
}
