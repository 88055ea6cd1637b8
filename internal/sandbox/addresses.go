package sandbox

import (
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

const (
	// DNSAddr is the cluster DNS stand-in, which every resolv.conf names.
	DNSAddr = "172.30.0.1:53"
	// ControlAddr is where control serves xDS and the CA.
	ControlAddr = "172.30.0.1:15012"

	maxNodes = 200
)

// The ranges that a manifest may not take a pod's address from.
var reserved = []netip.Prefix{
	netip.MustParsePrefix("172.30.0.0/16"),
	netip.MustParsePrefix("fd00:172:30::/48"),
}

// addressPlan hands out addresses. Every address is routed on its own, so the
// ranges serve only the reader: node N is 172.30.0.(10+N), its pods start at
// 10.244.N.2, and its proxies at 172.30.N.2.
type addressPlan struct {
	ipv6 bool
}

func (a addressPlan) pair(v4, v6 string, args ...any) []netip.Addr {
	ips := []netip.Addr{netip.MustParseAddr(fmt.Sprintf(v4, args...))}
	if a.ipv6 {
		ips = append(ips, netip.MustParseAddr(fmt.Sprintf(v6, args...)))
	}
	return ips
}

func (a addressPlan) hub() []netip.Addr { return a.pair("172.30.0.1", "fd00:172:30::1") }

func (a addressPlan) node(index int) []netip.Addr {
	return a.pair("172.30.0.%d", "fd00:172:30::%d", 10+index)
}

// proxy gives each generation of a node's proxy addresses of its own, since two
// run side by side during an upgrade.
func (a addressPlan) proxy(node, generation int) []netip.Addr {
	return a.pair("172.30.%d.%d", "fd00:172:30:%d::%d", node, 2+generation%250)
}

// pod returns the first free addresses at or after the node's range.
func (a addressPlan) pod(node int, taken func(netip.Addr) bool) ([]netip.Addr, error) {
	for block := range 256 {
		for host := 2; host < 255; host++ {
			ips := a.pair("10.244.%d.%d", "fd00:10:244:%d::%d", (node+block)%256, host)
			if !slices.ContainsFunc(ips, taken) {
				return ips, nil
			}
		}
	}
	return nil, fmt.Errorf("10.244.0.0/16 has no free address")
}

// requestedIPs returns the addresses that a pod's manifest asks for.
func requestedIPs(pod *corev1.Pod) ([]netip.Addr, error) {
	texts := []string{pod.Status.PodIP}
	for _, ip := range pod.Status.PodIPs {
		texts = append(texts, ip.IP)
	}
	var ips []netip.Addr
	for _, text := range texts {
		if text == "" {
			continue
		}
		ip, err := netip.ParseAddr(text)
		if err != nil || !ip.IsGlobalUnicast() || ip.Zone() != "" || ip.Is4In6() {
			return nil, fmt.Errorf("its status has the address %q, which is not a unicast IP address", text)
		}
		for _, prefix := range reserved {
			if prefix.Contains(ip) {
				return nil, fmt.Errorf("its address %s is in %s, which the sandbox keeps for nodes and proxies", ip, prefix)
			}
		}
		if slices.Contains(ips, ip) {
			continue
		}
		if other, ok := sameFamily(ips, ip); ok {
			return nil, fmt.Errorf("its addresses %s and %s are of the same family", other, ip)
		}
		ips = append(ips, ip)
	}
	return ips, nil
}

func sameFamily(ips []netip.Addr, like netip.Addr) (netip.Addr, bool) {
	for _, ip := range ips {
		if ip.Is4() == like.Is4() {
			return ip, true
		}
	}
	return netip.Addr{}, false
}
