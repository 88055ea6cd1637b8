package main

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// "ambientctl doctor --image" runs this in a pod. It prints, as JSON, why each
// backend does not work, or "" if it does.
func newKernelCommand() *cobra.Command {
	return &cobra.Command{
		Use: "kernel", Short: "Try each capture backend in a scratch network namespace", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// Where it cannot make a namespace, redirect.New takes nftables on trust.
			scratch, err := netns.New()
			if err != nil {
				return fmt.Errorf("making a scratch namespace: %w", err)
			}
			_, listErr := scratch.Listeners()
			scratch.Close()
			failures := map[redirect.Backend]string{}
			for _, backend := range []redirect.Backend{redirect.NFTables, redirect.EBPF} {
				r, err := redirect.New(backend)
				if err != nil {
					failures[backend] = err.Error()
					continue
				}
				r.Close()
				failures[backend] = ""
				if listErr != nil {
					failures[backend] = "the agent needs CONFIG_INET_DIAG: " + listErr.Error()
				}
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(failures)
		},
	}
}
