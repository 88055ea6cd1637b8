package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"github.com/ambientd/ambientd/ambient"
	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/agent/cniinstall"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/netns/redirect"
)

// agentFlags are the settings that the agent and cleanup share.
type agentFlags struct {
	set *pflag.FlagSet
	// variables maps a flag to its environment variable, which is istio-cni's wherever it has the setting.
	variables map[string]string

	args    ambient.AmbientArgs
	cluster kube.Config

	selectors, excluded, backend, repairMode, repairLabel, onUninstall string
	cniSocket, binDir, confDir, binary                                 string
	install                                                            bool
}

func newAgentFlags(set *pflag.FlagSet) *agentFlags {
	f := &agentFlags{set: set, variables: map[string]string{}, args: ambient.DefaultArgs()}
	bind := func(name, variable, usage string) string {
		f.variables[name] = variable
		return usage + " [$" + variable + "]"
	}
	text := func(p *string, name, variable, value, usage string) {
		set.StringVar(p, name, value, bind(name, variable, usage))
	}
	boolean := func(p *bool, name, variable, usage string) { set.BoolVar(p, name, *p, bind(name, variable, usage)) }
	a, policy := &f.args, &f.args.Membership

	f.cluster.AddFlags(set)
	text(&a.NodeName, "node-name", "NODE_NAME", "", "the node's `name`")
	text(&a.Namespace, "namespace", "POD_NAMESPACE", "", "the agent's own `namespace`, which is always excluded")
	text(&policy.SystemNamespace, "system-namespace", "SYSTEM_NAMESPACE", policy.SystemNamespace, "Istio's `namespace`")
	text(&f.excluded, "exclude-namespaces", "EXCLUDE_NAMESPACES", "", "comma `list` of namespaces never to enrol (default kube-system and the system namespace)")
	text(&f.selectors, "selectors", "AMBIENT_ENABLEMENT_SELECTOR", "", "`YAML` list of podSelector and namespaceSelector pairs (default: the istio.io/dataplane-mode label)")
	boolean(&policy.EnrollByDefault, "enroll-by-default", "AMBIENT_ENROLL_BY_DEFAULT", "enrol every pod that has not opted out")
	boolean(&policy.ForbidExclusions, "forbid-exclusions", "AMBIENT_FORBID_EXCLUSIONS", "ignore what pods write to leave the mesh or exclude traffic, unless their namespace allows it")
	text(&policy.Revision, "revision", "REVISION", "", "enrol only pods whose istio.io/rev label is this `name` (default: every pod)")

	text(&f.backend, "backend", "AMBIENT_BACKEND", string(a.Backend), "capture `backend` for new pods: auto, nftables or ebpf")
	boolean(&a.DNSCapture, "dns-capture", "AMBIENT_DNS_CAPTURE", "send pods' DNS queries to the proxy")
	boolean(&a.IPv6, "ipv6", "AMBIENT_IPV6", "capture IPv6")
	set.TextVar(&a.ProbeIPv4, "probe-source-ipv4", a.ProbeIPv4, bind("probe-source-ipv4", "HOST_PROBE_SNAT_IP", "source `address` of kubelet probes"))
	set.TextVar(&a.ProbeIPv6, "probe-source-ipv6", a.ProbeIPv6, bind("probe-source-ipv6", "HOST_PROBE_SNAT_IPV6", "source `address` of kubelet probes over IPv6"))
	boolean(&a.BranchENIProbes, "branch-eni-probes", "AMBIENT_ENABLE_AWS_BRANCH_ENI_PROBE", "route probes to pods that use AWS security groups")
	boolean(&a.ResetExistingConnections, "reset-existing-connections", "AMBIENT_RESET_EXISTING_CONNECTIONS", "reset connections that predate a pod's enrolment")

	text(&f.repairMode, "repair-mode", "REPAIR_MODE", string(a.RepairMode), "`mode` for a pod that has drifted: repair, delete, label or off")
	set.DurationVar(&a.RepairInterval, "repair-interval", a.RepairInterval, bind("repair-interval", "REPAIR_INTERVAL", "time between sweeps"))
	text(&f.repairLabel, "repair-label", "REPAIR_LABEL", a.RepairLabelKey+"="+a.RepairLabelValue, "`KEY=VALUE` to put on a broken pod in label mode")
	text(&a.Taint, "taint", "NODE_TAINT", a.Taint, "`key` of the taint to lift when the node can enrol pods; empty for none")
	boolean(&a.ReadyNeedsProxy, "ready-needs-proxy", "AMBIENT_READY_NEEDS_PROXY", "stay unready until a proxy is connected")
	text(&a.DaemonSet, "daemonset", "DAEMONSET_NAME", "", "`name` of the agent's DaemonSet, whose removal means an uninstall")
	text(&f.onUninstall, "on-uninstall", "AMBIENT_ON_UNINSTALL", "unenroll", "`action` at an uninstall: unenroll, or keep everything for istio-cni")

	text(&f.cniSocket, "cni-socket", "CNI_AGENT_SOCKET", cniserver.DefaultSocket, "`path` of the plugin's socket, the same on the host")
	text(&a.StatusSocket, "status-socket", "AGENT_STATUS_SOCKET", "", "`path` of the status socket (default: status.sock beside the plugin's)")
	text(&a.StandbySocket, "standby-socket", "AGENT_STANDBY_SOCKET", "", "wait for the node's present agent to end, and answer on this `path` whether this one could take over")
	text(&a.ZDSSocket, "zds-socket", "ZTUNNEL_UDS_ADDRESS", a.ZDSSocket, "`path` of the socket for proxies")
	text(&a.HTTPListen, "http-listen", "HTTP_LISTEN", ":15024", "`address` of /healthz, /readyz and /metrics; empty for none")
	text(&a.HostRoot, "host-root", "HOST_ROOT", "", "`directory` of the node's file system (default: /host if /host/proc exists, else /)")
	text(&a.ProcDir, "proc-dir", "HOST_PROC_DIR", "", "the node's /proc `directory` (default: under the host root)")
	text(&a.NetnsDir, "netns-dir", "HOST_NETNS_DIR", "", "the runtime's `directory` of network namespaces (default: var/run/netns under the host root)")
	text(&a.HostNetns, "host-netns", "HOST_NETNS", "", "`path` of the node's network namespace, for an agent that is not in it")

	f.install = true
	boolean(&f.install, "install-cni", "INSTALL_CNI", "manage the plugin's binary and configuration on the node")
	text(&f.binDir, "cni-bin-dir", "MOUNTED_CNI_BIN_DIR", "", "`directory` of CNI binaries (default: opt/cni/bin under the host root)")
	text(&f.confDir, "cni-conf-dir", "MOUNTED_CNI_NET_DIR", "", "`directory` of CNI configurations (default: etc/cni/net.d under the host root)")
	text(&f.binary, "cni-binary", "CNI_BINARY_SOURCE", "", "the plugin `file` to install (default: ambient-cni beside this program)")
	return f
}

// resolve fills unset flags from the environment, and returns the agent's settings.
func (f *agentFlags) resolve(getenv func(string) string, log *slog.Logger) (ambient.AmbientArgs, error) {
	implied, err := f.impliedByIstio(getenv)
	f.set.VisitAll(func(flag *pflag.Flag) {
		variable := f.variables[flag.Name]
		if flag.Changed || variable == "" {
			return
		}
		if value := cmp.Or(strings.TrimSpace(getenv(variable)), implied[flag.Name]); value != "" {
			if flag.Name == "selectors" {
				value = getenv(variable) // Indentation counts in YAML.
			}
			if setErr := f.set.Set(flag.Name, value); setErr != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", variable, setErr))
			}
		}
	})

	args := f.args
	args.Logger, args.Metrics = log, prometheus.NewRegistry()
	args.Kubeconfig, args.Manifests, args.StateDir = f.cluster.Kubeconfig, f.cluster.Manifests, f.cluster.StateDir
	args.RepairMode = ambient.RepairMode(f.repairMode)
	args.RepairLabelKey, args.RepairLabelValue, _ = strings.Cut(f.repairLabel, "=")
	args.StatusSocket = cmp.Or(args.StatusSocket, statusSocketBeside(f.cniSocket))
	args.Membership.ExcludeNamespaces = f.excludedNamespaces()
	args.KeepOnUninstall = f.onUninstall == "keep"
	if !args.KeepOnUninstall && f.onUninstall != "unenroll" {
		err = errors.Join(err, fmt.Errorf("--on-uninstall %q is not unenroll or keep", f.onUninstall))
	}
	if args.HostRoot == "" {
		args.HostRoot = "/"
		if _, statErr := os.Stat("/host/proc"); statErr == nil {
			args.HostRoot = "/host"
		}
	}
	if args.HostNetns == switchToHost {
		args.HostNetns = filepath.Join(cmp.Or(args.ProcDir, filepath.Join(args.HostRoot, "proc")), "1/ns/net")
	}
	var parseErr error
	args.Backend, parseErr = redirect.ParseBackend(f.backend)
	err = errors.Join(err, parseErr)
	if f.selectors != "" {
		args.Membership.Selectors, parseErr = membership.ParseSelectors(f.selectors)
		if parseErr != nil {
			err = errors.Join(err, fmt.Errorf("--selectors (AMBIENT_ENABLEMENT_SELECTOR): %w", parseErr))
		}
	}
	if err == nil && f.install {
		args.Installer, err = f.newInstaller(getenv, args)
	}
	return args, err
}

// switchToHost stands for the namespace of the node's first process.
const switchToHost = "pid1"

// impliedByIstio returns the flag values that istio-cni's differently shaped variables amount to.
func (f *agentFlags) impliedByIstio(getenv func(string) string) (map[string]string, error) {
	var err error
	is := func(variable string, want bool) bool {
		if getenv(variable) == "" {
			return false
		}
		value, parseErr := strconv.ParseBool(getenv(variable))
		if parseErr != nil {
			err = errors.Join(err, fmt.Errorf("%s is %q, and must be true or false", variable, getenv(variable)))
		}
		return parseErr == nil && value == want
	}
	implied := map[string]string{
		"repair-label": cmp.Or(getenv("REPAIR_BROKEN_POD_LABEL_KEY"), f.args.RepairLabelKey) + "=" +
			cmp.Or(getenv("REPAIR_BROKEN_POD_LABEL_VALUE"), f.args.RepairLabelValue),
	}
	switch {
	case is("REPAIR_ENABLED", false):
		implied["repair-mode"] = string(ambient.RepairOff)
	case is("REPAIR_REPAIR_PODS", true):
	case is("REPAIR_DELETE_PODS", true):
		implied["repair-mode"] = string(ambient.RepairByDeleting)
	case is("REPAIR_LABEL_PODS", true):
		implied["repair-mode"] = string(ambient.RepairByLabeling)
	}
	if is("ALLOW_SWITCH_TO_HOST_NS", true) {
		implied["host-netns"] = switchToHost
	}
	if is("NATIVE_NFTABLES", true) {
		implied["backend"] = string(redirect.NFTables)
	}
	if dir := getenv("CNI_AGENT_RUN_DIR"); dir != "" {
		implied["cni-socket"] = cniSocketIn(dir)
	}
	if port := getenv("MONITORING_PORT"); port != "" {
		implied["http-listen"] = ":" + port
	}
	return implied, err
}

func cniSocketIn(dir string) string {
	return filepath.Join(dir, filepath.Base(cniserver.DefaultSocket))
}

func statusSocketBeside(cniSocket string) string {
	return filepath.Join(filepath.Dir(cniSocket), "status.sock")
}

// excludedNamespaces always has the agent's own, so that the mesh's parts never wait for the agent.
func (f *agentFlags) excludedNamespaces() []string {
	names := []string{"kube-system", f.args.Membership.SystemNamespace}
	if f.set.Changed("exclude-namespaces") {
		names = strings.Split(f.excluded, ",")
	}
	var excluded []string
	for _, name := range append(names, f.args.Namespace) {
		name = strings.TrimSpace(name)
		if name != "" && !slices.Contains(excluded, name) {
			excluded = append(excluded, name)
		}
	}
	return excluded
}

func (f *agentFlags) newInstaller(getenv func(string) string, args ambient.AmbientArgs) (ambient.Installer, error) {
	config, err := cniinstall.ConfigFromEnv(getenv)
	if err != nil {
		return nil, err
	}
	config.BinarySource = f.binary
	config.BinDir = cmp.Or(f.binDir, filepath.Join(args.HostRoot, "opt/cni/bin"))
	config.ConfDir = cmp.Or(f.confDir, filepath.Join(args.HostRoot, "etc/cni/net.d"))
	config.Plugin.AgentSocket, config.Plugin.ExcludeNamespaces = f.cniSocket, args.Membership.ExcludeNamespaces
	config.Logger, config.Metrics = args.Logger, args.Metrics
	installer, err := cniinstall.New(config)
	if err != nil {
		return nil, err
	}
	return installer, nil
}
