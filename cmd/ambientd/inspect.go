package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/sys/probe"
	"github.com/ambientd/ambientd/netns"
)

// ambientctl runs these commands in the agent's container. Both print JSON.

func newProbeCommand() *cobra.Command {
	var hold time.Duration
	cmd := &cobra.Command{
		Use: "probe NAMESPACE/POD IP:PORT", Short: "Make one empty connection from a pod on this node", Hidden: true, Args: cobra.ExactArgs(2),
	}
	flags := newAgentFlags(cmd.Flags())
	cmd.Flags().DurationVar(&hold, "hold", 2*time.Second, "how long to wait for a refusal")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		to, err := netip.ParseAddrPort(args[1])
		if err != nil {
			return err
		}
		var result *probe.Result
		namespace, name, _ := strings.Cut(args[0], "/")
		wanted := func(pod status.Pod) bool { return pod.Namespace == namespace && pod.Name == name }
		err = visitPods(cmd, flags, wanted, func(_ status.Pod, ns *netns.NS) error {
			r, err := probe.Connect(cmd.Context(), func(ctx context.Context, network, address string) (conn net.Conn, err error) {
				err = ns.Do(func() error {
					conn, err = (&net.Dialer{}).DialContext(ctx, network, address)
					return err
				})
				return conn, err
			}, to, hold)
			result = &r
			return err
		})
		if err != nil {
			return err
		} else if result == nil {
			return fmt.Errorf("found no network namespace of pod %s on this node", args[0])
		}
		return json.NewEncoder(cmd.OutOrStdout()).Encode(result)
	}
	return cmd
}

func newClashesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "clashes NAMESPACE", Short: "List the proxy's ports that are taken in pods outside the mesh", Hidden: true, Args: cobra.ExactArgs(1),
	}
	flags := newAgentFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		taken := map[string][]uint16{}
		wanted := func(pod status.Pod) bool { return pod.Namespace == args[0] && pod.State == status.StateOutside }
		err := visitPods(cmd, flags, wanted, func(pod status.Pod, ns *netns.NS) error {
			sockets, err := ns.Listeners()
			for _, port := range podcapture.ProxyPorts() {
				if slices.ContainsFunc(sockets, func(s netns.Socket) bool { return s.Protocol == netns.TCP && s.Local.Port() == port }) {
					taken[pod.Name] = append(taken[pod.Name], port)
				}
			}
			return err
		})
		if err != nil {
			return err
		}
		return json.NewEncoder(cmd.OutOrStdout()).Encode(taken)
	}
	return cmd
}

// visitPods calls visit for each wanted pod of the running agent whose namespace can be found.
func visitPods(cmd *cobra.Command, flags *agentFlags, wanted func(status.Pod) bool, visit func(status.Pod, *netns.NS) error) error {
	args, err := flags.resolve(os.Getenv, slog.Default())
	if err != nil {
		return err
	}
	node, err := status.Fetch(cmd.Context(), statusSocketFromEnv())
	if err != nil {
		return err
	}
	pods := slices.DeleteFunc(node.Pods, func(pod status.Pod) bool { return !wanted(pod) })
	var sought []netns.Pod
	for _, pod := range pods {
		sought = append(sought, netns.Pod{UID: pod.UID, IPs: pod.IPs})
	}
	found, err := netns.Finder{
		Dir:  cmp.Or(args.NetnsDir, filepath.Join(args.HostRoot, "var/run/netns")),
		Proc: cmp.Or(args.ProcDir, filepath.Join(args.HostRoot, "proc")),
	}.Find(sought)
	for _, pod := range pods {
		if ns := found[pod.UID]; ns != nil {
			if err == nil {
				err = visit(pod, ns)
			}
			ns.Close()
		}
	}
	return err
}
