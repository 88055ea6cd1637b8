package main

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/ambientd/ambientd/ambient"
)

func resolveAgentFlags(t *testing.T, env map[string]string, commandLine ...string) (*agentFlags, ambient.AmbientArgs, error) {
	t.Helper()
	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	flags := newAgentFlags(set)
	if err := set.Parse(commandLine); err != nil {
		t.Fatal(err)
	}
	args, err := flags.resolve(func(name string) string { return env[name] }, slog.New(slog.DiscardHandler))
	return flags, args, err
}

func TestTheAgentReadsIstioCNIsVariables(t *testing.T) {
	flags, args, err := resolveAgentFlags(t, map[string]string{
		"NODE_NAME":                   "n1",
		"POD_NAMESPACE":               "mesh",
		"EXCLUDE_NAMESPACES":          "kube-system, tools",
		"AMBIENT_ENABLEMENT_SELECTOR": "  - podSelector: {}\n  - namespaceSelector: {}\n",
		"AMBIENT_DNS_CAPTURE":         "false",
		"HOST_PROBE_SNAT_IP":          "169.254.7.1",
		"NATIVE_NFTABLES":             "true",
		"REPAIR_REPAIR_PODS":          "false",
		"REPAIR_LABEL_PODS":           "true",
		"REPAIR_BROKEN_POD_LABEL_KEY": "broken",
		"CNI_AGENT_RUN_DIR":           "/run/x",
		"MONITORING_PORT":             "15014",
		"ALLOW_SWITCH_TO_HOST_NS":     "true",
		"HOST_ROOT":                   "/node",
	})
	if err != nil {
		t.Fatal(err)
	}
	got := fmt.Sprintln(args.NodeName, args.Membership.ExcludeNamespaces, args.DNSCapture, args.ProbeIPv4, args.Backend, args.RepairMode,
		args.RepairLabelKey, args.RepairLabelValue, flags.cniSocket, args.StatusSocket, args.HTTPListen, args.HostNetns, args.Installer != nil)
	want := "n1 [kube-system tools mesh] false 169.254.7.1 nftables label broken true /run/x/cni.sock /run/x/status.sock :15014 /node/proc/1/ns/net true\n"
	if got != want {
		t.Fatalf("got  %swant %s", got, want)
	}
}

func TestAnAgentFlagOutranksItsVariable(t *testing.T) {
	_, args, err := resolveAgentFlags(t,
		map[string]string{"AMBIENT_IPV6": "true", "REPAIR_DELETE_PODS": "true", "NODE_TAINT": "a", "INSTALL_CNI": "true"},
		"--ipv6=false", "--repair-mode=off", "--taint=", "--install-cni=false")
	if err != nil || args.IPv6 || args.RepairMode != ambient.RepairOff || args.Taint != "" || args.Installer != nil {
		t.Fatalf("got %+v, %v", args, err)
	}
	if got := fmt.Sprint(args.Membership.ExcludeNamespaces); got != "[kube-system istio-system]" {
		t.Fatalf("excluded by default: %s", got)
	}
}

func TestABadAgentVariableIsRefusedByName(t *testing.T) {
	for _, c := range []struct{ variable, value, want string }{
		{"AMBIENT_IPV6", "yes", "AMBIENT_IPV6"},
		{"REPAIR_ENABLED", "no", "REPAIR_ENABLED"},
		{"REPAIR_INTERVAL", "5", "REPAIR_INTERVAL"},
		{"HOST_PROBE_SNAT_IP", "169.254", "HOST_PROBE_SNAT_IP"},
		{"AMBIENT_ENABLEMENT_SELECTOR", "- podSelektor: {}", "podSelektor"},
		{"AMBIENT_BACKEND", "iptables", `"iptables"`},
		{"AMBIENT_ON_UNINSTALL", "nothing", `"nothing"`},
		{"CNI_CONF_NAME", "../x.conf", "CNI_CONF_NAME"},
	} {
		if _, _, err := resolveAgentFlags(t, map[string]string{c.variable: c.value}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s=%s: got %v, want an error with %s", c.variable, c.value, err, c.want)
		}
	}
}
