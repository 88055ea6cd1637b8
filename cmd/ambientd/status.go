package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/cniserver"
)

func newStatusCommand() *cobra.Command {
	var socket, output string
	cmd := &cobra.Command{
		Use:   "status [NAMESPACE[/POD]]",
		Short: "Show, for each pod on this node, whether it is really in the mesh",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error {
			if output != "table" && output != "json" {
				return fmt.Errorf("--output %q is not table or json", output)
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
			defer cancel()
			node, err := status.Fetch(ctx, cmp.Or(socket, statusSocketFromEnv()))
			if err != nil {
				return fmt.Errorf("%w (run this as root, in the agent's container or on its node)", err)
			}
			if len(names) == 1 {
				namespace, name, _ := strings.Cut(names[0], "/")
				node.Pods = slices.DeleteFunc(node.Pods, func(pod status.Pod) bool {
					return pod.Namespace != namespace || name != "" && pod.Name != name
				})
				if len(node.Pods) == 0 {
					return fmt.Errorf("node %s has no pod that matches %q", node.Name, names[0])
				}
			}
			if output == "table" {
				return node.Print(cmd.OutOrStdout())
			}
			encoder := json.NewEncoder(cmd.OutOrStdout())
			encoder.SetIndent("", "  ")
			return encoder.Encode(node)
		},
	}
	cmd.Flags().StringVar(&socket, "status-socket", "", "`path` of the agent's status socket (default "+status.DefaultSocket+") [$AGENT_STATUS_SOCKET]")
	cmd.Flags().StringVarP(&output, "output", "o", "table", "`format`: table or json")
	return cmd
}

// statusSocketFromEnv finds the socket of an agent that has the same environment.
func statusSocketFromEnv() string {
	cniSocket := cniserver.DefaultSocket
	if dir := os.Getenv("CNI_AGENT_RUN_DIR"); dir != "" {
		cniSocket = cniSocketIn(dir)
	}
	return cmp.Or(os.Getenv("AGENT_STATUS_SOCKET"), statusSocketBeside(cmp.Or(os.Getenv("CNI_AGENT_SOCKET"), cniSocket)))
}

// newPreparedCommand is the agent's startup probe. Two agents share the node's port, so only this tells them apart.
func newPreparedCommand() *cobra.Command {
	return &cobra.Command{
		Use: "prepared STANDBY-SOCKET", Short: "Succeed if this container's agent is at work or could take over", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			conn, err := net.Dial("unix", args[0])
			if err != nil {
				return err
			}
			defer conn.Close()
			why, err := io.ReadAll(conn)
			if len(why) > 0 {
				return errors.New(string(why))
			}
			return err
		},
	}
}
