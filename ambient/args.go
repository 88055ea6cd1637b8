package ambient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/netns/redirect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// RepairMode is what the agent does about an enrolled pod that has drifted.
type RepairMode string

const (
	// RepairInPlace puts the pod's rules and listeners back.
	RepairInPlace RepairMode = "repair"
	// RepairByDeleting evicts the pod, within its disruption budget.
	RepairByDeleting RepairMode = "delete"
	// RepairByLabeling labels the pod, for someone else to act on.
	RepairByLabeling RepairMode = "label"
	// RepairOff only reports changes to a network namespace that this process has captured.
	RepairOff RepairMode = "off"
)

// Installer puts the CNI plugin on the node and keeps it there. If it also has the method
// Rehearse() error, which must change nothing, a standby agent is not prepared while that fails.
type Installer interface {
	// Run leaves the plugin in place when it returns.
	Run(ctx context.Context) error
	// Ready returns nil while the runtime would call the plugin.
	Ready() error
	// Healthy returns an error when only a restart would help.
	Healthy() error
	// Uninstall removes the plugin, and keeps Run from putting it back.
	Uninstall() error
}

// AmbientArgs are the agent's settings. Start from [DefaultArgs].
type AmbientArgs struct {
	// NodeName is the node whose pods are served. It is required.
	NodeName string
	// Kubeconfig names the API server; empty means in-cluster. Manifests and
	// StateDir put a directory of YAML files in its place.
	Kubeconfig, Manifests, StateDir string

	// Membership decides which pods are enrolled.
	Membership membership.Policy

	// Backend captures pods that are not captured yet. The others keep theirs.
	Backend redirect.Backend
	// DNSCapture is the default for pods without a dns-capture annotation.
	DNSCapture bool
	// IPv6 captures IPv6 as well as IPv4.
	IPv6 bool
	// ProbeIPv4 and ProbeIPv6 are the source addresses that kubelet probes are given.
	ProbeIPv4, ProbeIPv6 netip.Addr
	// BranchENIProbes routes probes to pods that use AWS security groups.
	BranchENIProbes bool
	// ResetExistingConnections resets connections that predate a pod's enrolment.
	ResetExistingConnections bool

	RepairMode RepairMode
	// RepairInterval is the time between sweeps.
	RepairInterval time.Duration
	// RepairLabelKey and RepairLabelValue mark a pod under RepairByLabeling.
	RepairLabelKey, RepairLabelValue string

	// Taint is the key of a taint to lift once the node can enrol pods. Empty means none.
	Taint string
	// ReadyNeedsProxy makes readiness wait for a proxy, as the taint does.
	ReadyNeedsProxy bool

	// Namespace and DaemonSet name the agent's own DaemonSet. An agent that
	// stops because it is gone frees the node, unless KeepOnUninstall is set.
	Namespace, DaemonSet string
	KeepOnUninstall      bool

	// ZDSSocket is where proxies connect.
	ZDSSocket string
	// StatusSocket serves the report of package status. Empty means none.
	StatusSocket string
	// StandbySocket, if set, makes an agent that finds another on the node wait for that one
	// to end, where it would otherwise fail. It tells whoever connects there why it could
	// not take over yet, or nothing. The path must be this agent's alone.
	StandbySocket string
	// HTTPListen serves /healthz, /readyz and /metrics. Empty means none.
	HTTPListen string

	// HostRoot is where the agent sees the node's file system.
	HostRoot string
	// ProcDir and NetnsDir are the node's /proc and the runtime's directory of
	// network namespaces. Empty means the usual places under HostRoot.
	ProcDir, NetnsDir string
	// HostNetns is the path of the node's network namespace. Empty means the agent's own.
	HostNetns string

	// Installer is nil when something else installs the plugin.
	Installer Installer
	// Metrics receives the agent's metrics, and is what /metrics serves. Nil means a new one.
	Metrics *prometheus.Registry
	// Logger is nil for silence.
	Logger *slog.Logger

	// withdrawalDelay is how long a pod that leaves goes on taking tunnels, for peers that have not heard yet.
	withdrawalDelay time.Duration
}

// DefaultArgs returns the settings of an agent that runs directly on a node.
func DefaultArgs() AmbientArgs {
	return AmbientArgs{
		Membership:       membership.Default(),
		Backend:          redirect.NFTables,
		DNSCapture:       true,
		IPv6:             true,
		ProbeIPv4:        redirect.DefaultProbeIPv4,
		ProbeIPv6:        redirect.DefaultProbeIPv6,
		BranchENIProbes:  true,
		RepairMode:       RepairInPlace,
		RepairInterval:   5 * time.Second,
		RepairLabelKey:   "cni.istio.io/uninitialized",
		RepairLabelValue: "true",
		Taint:            "cni.istio.io/not-ready",
		ZDSSocket:        ztunnelapi.DefaultSocket,
		HostRoot:         "/",
	}
}

const minRepairInterval = 100 * time.Millisecond

func (a *AmbientArgs) fillDefaults() {
	a.HostRoot = cmp.Or(a.HostRoot, "/")
	a.ProcDir = cmp.Or(a.ProcDir, filepath.Join(a.HostRoot, "proc"))
	a.NetnsDir = cmp.Or(a.NetnsDir, filepath.Join(a.HostRoot, "var/run/netns"))
	a.Logger = cmp.Or(a.Logger, slog.New(slog.DiscardHandler))
	a.Metrics = cmp.Or(a.Metrics, prometheus.NewRegistry())
	a.withdrawalDelay = cmp.Or(a.withdrawalDelay, 5*time.Second)
}

func (a *AmbientArgs) validate() error {
	var problems []error
	check := func(ok bool, format string, values ...any) {
		if !ok {
			problems = append(problems, fmt.Errorf(format, values...))
		}
	}
	checkName := func(what, name string, faults []string) {
		check(len(faults) == 0, "%s %q: %s", what, name, strings.Join(faults, "; "))
	}
	check(a.NodeName != "", "the node's name is required")
	check(a.ZDSSocket != "", "the ZDS socket's path is required")
	check(a.ProbeIPv4.Is4(), "the IPv4 probe source %s is not an IPv4 address", a.ProbeIPv4)
	check(!a.IPv6 || a.ProbeIPv6.Is6() && !a.ProbeIPv6.Is4In6(), "the IPv6 probe source %s is not an IPv6 address", a.ProbeIPv6)
	check(a.RepairInterval >= minRepairInterval, "the repair interval %s is below %s", a.RepairInterval, minRepairInterval)
	check(a.DaemonSet == "" || a.Namespace != "", "DaemonSet %q is named without the agent's namespace", a.DaemonSet)
	switch a.RepairMode {
	case RepairInPlace, RepairByDeleting, RepairOff:
	case RepairByLabeling:
		checkName("repair label key", a.RepairLabelKey, validation.IsQualifiedName(a.RepairLabelKey))
		checkName("repair label value", a.RepairLabelValue, validation.IsValidLabelValue(a.RepairLabelValue))
	default:
		check(false, "repair mode %q is not one of repair, delete, label and off", a.RepairMode)
	}
	if a.Taint != "" {
		checkName("taint", a.Taint, validation.IsQualifiedName(a.Taint))
	}
	for _, name := range a.Membership.ExcludeNamespaces {
		checkName("excluded namespace", name, validation.IsDNS1123Label(name))
	}
	return errors.Join(problems...)
}

func (a *AmbientArgs) connect() (*kube.Client, error) {
	return kube.New(kube.Config{
		Kubeconfig: a.Kubeconfig,
		Manifests:  a.Manifests,
		StateDir:   a.StateDir,
		Writer:     "agent-" + a.NodeName,
		Log:        a.Logger,
	})
}
