package xds

import (
	"net/netip"
	"strings"
)

// EntryName is the name of the WorkloadEntry that control makes for a VM, and so of the workload that the VM's
// proxy looks for. IPv6 is written in full, since a name cannot end in the dashes that "::" would leave.
func EntryName(group string, ip netip.Addr, network string) string {
	name := group + "-" + strings.ReplaceAll(ip.Unmap().StringExpanded(), ":", "-")
	if network != "" {
		name += "-" + network
	}
	return name
}
