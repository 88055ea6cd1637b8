package redirect

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// The proxy's ports inside a captured namespace.
const (
	OutboundPort = wellknown.OutboundPort
	InboundPort  = wellknown.InboundPort
	HBONEPort    = wellknown.HBONEPort
	DNSPort      = wellknown.DNSPort
)

// Packet marks. Only the bits of MarkMask count.
const (
	ProxyMark  = 0x539 // on the proxy's sockets: never captured
	ReturnMark = 0x111 // delivered inside the namespace, whatever the destination
	MarkMask   = 0xfff
)

// The longest lists that a Config may hold.
const (
	MaxPorts      = 64
	MaxCIDRs      = 64
	MaxInterfaces = 32
)

const nameServerPort = 53

// The source addresses that Istio gives to the kubelet's probes.
var (
	DefaultProbeIPv4 = wellknown.ProbeIPv4
	DefaultProbeIPv6 = wellknown.ProbeIPv6
)

// Config says what to capture. The zero value captures all IPv4 TCP, in both directions.
type Config struct {
	// IPv6 captures IPv6 too. It is safe to set for a namespace or a kernel that has no IPv6.
	IPv6 bool
	// DNS sends UDP and TCP for port 53 to DNSPort.
	DNS bool
	// Ingress leaves inbound connections alone, as a gateway needs.
	Ingress bool
	// Leaving captures nothing new, and keeps only what the connections through the proxy need to go on.
	Leaving bool

	// TCP from and to the probe addresses is not captured. They are zero where there is no kubelet.
	ProbeIPv4, ProbeIPv6 netip.Addr

	// TCP that arrives on a virtual interface is outbound traffic: that of a nested container or virtual machine.
	VirtualInterfaces []string
	// ExcludeInterfaces are not captured in either direction.
	ExcludeInterfaces []string

	// Ports are matched against the destination, and CIDRs against the remote address. The outbound lists apply to
	// DNS and to virtual interfaces too.
	ExcludeInboundPorts, ExcludeOutboundPorts []uint16
	ExcludeInboundCIDRs, ExcludeOutboundCIDRs []netip.Prefix
}

// Validate reports everything that is wrong with c.
func (c Config) Validate() error {
	return errors.Join(
		validProbes(c.ProbeIPv4, c.ProbeIPv6),
		validList("virtual interfaces", c.VirtualInterfaces, MaxInterfaces, ValidInterfaceName),
		validList("excluded interfaces", c.ExcludeInterfaces, MaxInterfaces, ValidInterfaceName),
		validList("excluded inbound ports", c.ExcludeInboundPorts, MaxPorts, validPort),
		validList("excluded outbound ports", c.ExcludeOutboundPorts, MaxPorts, validPort),
		validList("excluded inbound CIDRs", c.ExcludeInboundCIDRs, MaxCIDRs, validCIDR),
		validList("excluded outbound CIDRs", c.ExcludeOutboundCIDRs, MaxCIDRs, validCIDR),
	)
}

// ValidInterfaceName accepts 1 to 15 letters, digits, dots, dashes and underscores.
func ValidInterfaceName(name string) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
	if name == "" || len(name) > 15 || name == "." || name == ".." || strings.Trim(name, allowed) != "" {
		return fmt.Errorf("%.40q is not an interface name: use 1 to 15 letters, digits, dots, dashes and underscores", name)
	}
	return nil
}

func validList[T any](what string, list []T, limit int, valid func(T) error) error {
	if len(list) > limit {
		return fmt.Errorf("%s: %d are listed, and the limit is %d", what, len(list), limit)
	}
	for _, item := range list {
		if err := valid(item); err != nil {
			return fmt.Errorf("%s: %w", what, err)
		}
	}
	return nil
}

func validPort(port uint16) error {
	if port == 0 {
		return errors.New("0 is not a port")
	}
	return nil
}

func validCIDR(p netip.Prefix) error {
	if !p.IsValid() || p.Addr().Is4In6() {
		return fmt.Errorf("%s is not an IPv4 or IPv6 CIDR", p)
	}
	return nil
}

func validProbes(v4, v6 netip.Addr) error {
	if v4.IsValid() && (!v4.Is4() || v4.IsUnspecified()) {
		return fmt.Errorf("probe address %s is not an IPv4 host address", v4)
	}
	if v6.IsValid() && (v6.Unmap().Is4() || v6.IsUnspecified() || v6.Zone() != "") {
		return fmt.Errorf("probe address %s is not an IPv6 host address", v6)
	}
	return nil
}

// normal gives equal values for configurations that differ only in order, repeats and host bits.
func (c Config) normal() Config {
	cidrs := func(list []netip.Prefix) []netip.Prefix {
		list = slices.Clone(list)
		for i := range list {
			list[i] = list[i].Masked()
		}
		slices.SortFunc(list, netip.Prefix.Compare)
		return slices.Compact(list)
	}
	c.VirtualInterfaces = slices.Compact(slices.Sorted(slices.Values(c.VirtualInterfaces)))
	c.ExcludeInterfaces = slices.Compact(slices.Sorted(slices.Values(c.ExcludeInterfaces)))
	c.ExcludeInboundPorts = slices.Compact(slices.Sorted(slices.Values(c.ExcludeInboundPorts)))
	c.ExcludeOutboundPorts = slices.Compact(slices.Sorted(slices.Values(c.ExcludeOutboundPorts)))
	c.ExcludeInboundCIDRs, c.ExcludeOutboundCIDRs = cidrs(c.ExcludeInboundCIDRs), cidrs(c.ExcludeOutboundCIDRs)
	return c
}

// probes returns the probe addresses of the captured families.
func (c Config) probes() []netip.Prefix {
	var list []netip.Prefix
	if c.ProbeIPv4.IsValid() {
		list = append(list, netip.PrefixFrom(c.ProbeIPv4, 32))
	}
	if c.ProbeIPv6.IsValid() && c.IPv6 {
		list = append(list, netip.PrefixFrom(c.ProbeIPv6, 128))
	}
	return list
}

// Backend is a way to capture.
type Backend string

// The backends. Auto stands for eBPF where that works, and else for nftables.
const (
	Auto     Backend = "auto"
	NFTables Backend = "nftables"
	EBPF     Backend = "ebpf"
)

// ParseBackend reads a backend's name. The empty name is Auto.
func ParseBackend(name string) (Backend, error) {
	switch b := Backend(name); b {
	case "":
		return Auto, nil
	case Auto, NFTables, EBPF:
		return b, nil
	}
	return "", fmt.Errorf("unknown capture backend %q: use auto, nftables or ebpf", name)
}
