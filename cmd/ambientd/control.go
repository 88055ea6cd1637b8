package main

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/control"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/translate"
)

func newControlCommand() *cobra.Command {
	var o control.Options
	var listen, httpListen, meshConfig string
	cmd := &cobra.Command{
		Use:   "control",
		Short: "Serve workloads, services, policies and certificates to proxies",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if meshConfig != "" {
				data, err := os.ReadFile(meshConfig)
				if err != nil {
					return fmt.Errorf("--mesh-config: %w", err)
				}
				err = cmp.Or(translate.CheckMeshConfig(data), o.Mesh.ReadMeshConfig(data))
				if err != nil {
					return fmt.Errorf("--mesh-config %s: %w", meshConfig, err)
				}
			}
			o.Log = slog.Default()
			server, err := control.New(o)
			if err != nil {
				return err
			}
			grpcListener, err := net.Listen("tcp", listen)
			if err != nil {
				return fmt.Errorf("--listen: %w", err)
			}
			defer grpcListener.Close()
			httpListener, err := net.Listen("tcp", httpListen)
			if err != nil {
				return fmt.Errorf("--http-listen: %w", err)
			}
			// Nearly all of the heap is a cache that lives long, and Go's default would double it.
			if os.Getenv("GOGC") == "" {
				debug.SetGCPercent(50)
			}
			return server.Run(cmd.Context(), grpcListener, httpListener)
		},
	}
	list := func(variable string) []string {
		return strings.FieldsFunc(os.Getenv(variable), func(r rune) bool { return r == ',' || r == ' ' })
	}
	f := cmd.Flags()
	f.SortFlags = false
	o.Cluster.AddFlags(f)
	f.StringVar(&listen, "listen", ":15012", "`address` for xDS and certificates, over TLS")
	f.StringVar(&httpListen, "http-listen", ":15014", "`address` for /healthz, /readyz and /metrics")
	f.StringVar(&o.Name, "name", os.Getenv("POD_NAME"), "this replica's name in the Lease [POD_NAME] (default: made from the host name)")

	f.StringVar(&o.Mesh.SystemNamespace, "namespace", cmp.Or(os.Getenv("POD_NAMESPACE"), translate.DefaultNamespace), "namespace of the root Secret and the Lease [POD_NAMESPACE]")
	f.StringVar(&o.Mesh.RootNamespace, "root-namespace", "", "namespace of mesh-wide policies (default: --namespace)")
	f.StringVar(&o.Mesh.ClusterID, "cluster-id", cmp.Or(os.Getenv("CLUSTER_ID"), translate.DefaultClusterID), "name of this cluster [CLUSTER_ID]")
	f.StringVar(&o.Mesh.TrustDomain, "trust-domain", os.Getenv("TRUST_DOMAIN"), "SPIFFE trust domain [TRUST_DOMAIN] (default: cluster.local)")
	f.StringVar(&o.Mesh.ClusterDomain, "cluster-domain", translate.DefaultDomain, "DNS suffix of Services")
	f.StringVar(&o.Mesh.Revision, "revision", cmp.Or(os.Getenv("REVISION"), translate.DefaultRevision), "ignore Istio objects labelled for another revision [REVISION]")
	f.StringVar(&meshConfig, "mesh-config", "", "Istio mesh configuration `file`, read at start")
	f.BoolVar(&o.Mesh.DryRunPolicies, "dry-run-policies", true, "send policies annotated istio.io/dry-run, which proxies log; ztunnel before 1.29 would enforce them")
	f.StringVar((*string)(&o.Mesh.AppPortTunnels), "app-port-tunnels", string(translate.ForPolicies),
		"`when` a tunnel goes to the application's own port: policy (if a NetworkPolicy names ports), always (for a CNI's own kinds of policy) or never")
	f.BoolVar(&o.Mesh.AutoAllowWaypoints, "auto-allow-waypoints", false, "give the workloads behind a waypoint an ALLOW policy for it")

	f.StringSliceVar(&o.ServerNames, "server-names", nil, "`names` and addresses in control's own certificate (default: ambientd-control.NAMESPACE.svc, istiod.NAMESPACE.svc, localhost)")
	f.StringSliceVar(&o.TrustedNodeAccounts, "trusted-node-accounts", list("CA_TRUSTED_NODE_ACCOUNTS"), "`namespace/account` of the node proxies [CA_TRUSTED_NODE_ACCOUNTS] (default: ztunnel and ambientd-proxy in --namespace)")
	f.StringSliceVar(&o.TokenAudiences, "token-audiences", list("TOKEN_AUDIENCES"), "`audiences` accepted in tokens [TOKEN_AUDIENCES] (default: istio-ca)")
	f.StringVar(&o.CACerts, "cacerts", cmp.Or(os.Getenv("ROOT_CA_DIR"), "/etc/cacerts"), "`directory` of a CA of your own, used if it holds one [ROOT_CA_DIR]")
	f.DurationVar(&o.TTL, "cert-ttl", ca.DefaultTTL, "lifetime of a certificate whose request names none")
	f.DurationVar(&o.MaxTTL, "max-cert-ttl", ca.DefaultMaxTTL, "longest lifetime that may be requested")
	f.StringVar(&o.SignerName, "signer-name", "", "have this signer of the Kubernetes CertificateSigningRequest API sign")
	f.StringVar(&o.SignerRoots, "signer-roots", "", "PEM `file` with the roots of --signer-name")
	f.BoolVar(&o.SignerApprove, "signer-approve", false, "approve the requests sent to --signer-name")
	return cmd
}
