package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/bundle"
)

func newVMCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "vm", Short: "Bring machines outside Kubernetes into the mesh"}
	cmd.AddCommand(newBundleCommand(g))
	return cmd
}

type bundleRequest struct {
	bundle.Bundle
	output, address, controlNamespace, audience string
	excludePorts                                []uint
	variables                                   []string
	tokenTTL                                    time.Duration
}

func newBundleCommand(g *globals) *cobra.Command {
	var r bundleRequest
	cmd := &cobra.Command{
		Use:   "bundle [NAMESPACE/]GROUP --control HOST:PORT -o DIR",
		Short: "Write the files with which a VM joins a WorkloadGroup",
		Long: `Write the files with which a VM joins a WorkloadGroup: the mesh's root, a
short-lived token, the settings and a systemd unit.

The VM trades the token for a certificate and renews with that, so the token has
to be valid only at the first start.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			r.Namespace, r.Group = g.namespace(), args[0]
			if namespace, group, qualified := strings.Cut(args[0], "/"); qualified {
				r.Namespace, r.Group = namespace, group
			}
			if err := r.readFlags(); err != nil {
				return err
			}
			m, err := g.mesh(cmd.Context())
			if err != nil {
				return err
			}
			if err := r.ReadGroup(cmd.Context(), m.Cluster); err != nil {
				return err
			}
			if m.StateDir != "" {
				err = r.FromStateDir(m.StateDir, r.tokenTTL)
			} else {
				err = r.FromCluster(cmd.Context(), m.Cluster, r.controlNamespace, r.audience, r.tokenTTL)
			}
			if err != nil {
				return err
			}
			if err := r.Write(r.output); err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), `Wrote %s. Copy it to /etc/ambientd on the VM, and ambient-proxy to /usr/local/bin. Then, as root:
  systemctl enable --now /etc/ambientd/ambient-proxy.service
`, r.output)
			if r.Token != "" {
				fmt.Fprintf(cmd.OutOrStdout(), "The token is a secret, and lasts %v.\n", r.tokenTTL)
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&r.output, "output", "o", "", "the `directory` to write")
	flags.StringVar(&r.Control, "control", "", "the `host:port` at which the VM reaches control's port 15012")
	flags.StringVar(&r.ServerName, "server-name", "", "a `name` in control's certificate (default istiod.CONTROL-NAMESPACE.svc)")
	flags.StringVar(&r.controlNamespace, "control-namespace", "istio-system", "the `namespace` in which control runs")
	flags.StringVar(&r.address, "address", "", "the VM's `IP` (default: the one from which it reaches control)")
	flags.StringVar(&r.ClusterID, "cluster-id", "Kubernetes", "control's --cluster-id")
	flags.StringVar(&r.audience, "token-audience", "istio-ca", "one of control's --token-audiences")
	flags.DurationVar(&r.tokenTTL, "token-ttl", time.Hour, "how long the token lasts; 0 writes none, for a VM that has one from its platform")
	flags.BoolVar(&r.DNS, "capture-dns", true, "answer the mesh's names on the VM")
	flags.UintSliceVar(&r.excludePorts, "exclude-port", nil, "a local `port` that is not captured, besides SSH")
	flags.StringArrayVar(&r.variables, "env", nil, "another `NAME=VALUE` for the proxy")
	return cmd
}

func (r *bundleRequest) readFlags() error {
	if r.output == "" || r.Control == "" {
		return errors.New("--output and --control are required")
	}
	if r.tokenTTL < 0 {
		return errors.New("--token-ttl cannot be negative")
	}
	r.ServerName = cmp.Or(r.ServerName, "istiod."+r.controlNamespace+".svc")
	if r.address != "" {
		var err error
		if r.Address, err = netip.ParseAddr(r.address); err != nil {
			return fmt.Errorf("--address: %w", err)
		}
	}
	for _, port := range r.excludePorts {
		if port == 0 || port > 65535 {
			return fmt.Errorf("--exclude-port: %d is not a port", port)
		}
		r.ExcludePorts = append(r.ExcludePorts, strconv.Itoa(int(port)))
	}
	r.Extra = map[string]string{}
	for _, variable := range r.variables {
		name, value, ok := strings.Cut(variable, "=")
		if !ok {
			return errors.New("--env takes NAME=VALUE")
		}
		r.Extra[name] = value
	}
	return nil
}
