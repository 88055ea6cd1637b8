// Package podcapture reads the annotations with which a pod tunes its capture.
package podcapture

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/netns/redirect"
)

// Pod annotations that tune capture. A change takes effect in a running pod.
const (
	DNSCaptureAnnotation           = "ambient.istio.io/dns-capture"
	BypassInboundAnnotation        = "ambient.istio.io/bypass-inbound-capture"
	VirtualInterfacesAnnotation    = "istio.io/reroute-virtual-interfaces"
	ExcludeInboundPortsAnnotation  = "ambient.istio.io/exclude-inbound-ports"
	ExcludeOutboundPortsAnnotation = "ambient.istio.io/exclude-outbound-ports"
	ExcludeInboundCIDRsAnnotation  = "ambient.istio.io/exclude-inbound-cidrs"
	ExcludeOutboundCIDRsAnnotation = "ambient.istio.io/exclude-outbound-cidrs"
	ExcludeInterfacesAnnotation    = "ambient.istio.io/exclude-interfaces"
)

// ProxyPorts are the ports that a proxy needs inside a pod.
func ProxyPorts() []uint16 {
	return []uint16{redirect.OutboundPort, redirect.InboundPort, redirect.HBONEPort, redirect.DNSPort}
}

// InboundGaps says which of a pod's ports its annotations may keep a peer's connection from the proxy on: all, or some.
func InboundGaps(annotations map[string]string) (all bool, ports []uint16) {
	config, _ := Config(redirect.Config{}, annotations)
	return config.Ingress || len(config.ExcludeInboundCIDRs) > 0 || slices.Contains(config.ExcludeInterfaces, primaryInterface), config.ExcludeInboundPorts
}

// primaryInterface is the one with the pod's own address. As a virtual interface, what arrives on it would count as the pod's own dials.
const primaryInterface = "eth0"

// Exclusions lists what a pod's configuration keeps from the proxy or from policy, as the annotations that ask for it.
func Exclusions(c redirect.Config) (exclusions []string) {
	if c.Ingress {
		exclusions = append(exclusions, BypassInboundAnnotation)
	}
	if slices.Contains(c.VirtualInterfaces, primaryInterface) {
		exclusions = append(exclusions, listed(VirtualInterfacesAnnotation, []string{primaryInterface})...)
	}
	return slices.Concat(exclusions,
		listed(ExcludeInboundPortsAnnotation, c.ExcludeInboundPorts), listed(ExcludeInboundCIDRsAnnotation, c.ExcludeInboundCIDRs),
		listed(ExcludeOutboundPortsAnnotation, c.ExcludeOutboundPorts), listed(ExcludeOutboundCIDRsAnnotation, c.ExcludeOutboundCIDRs),
		listed(ExcludeInterfacesAnnotation, c.ExcludeInterfaces))
}

// Permitted is Config, but without the exclusions where the pod's membership forbids them. Those are then described too.
func Permitted(agent redirect.Config, annotations map[string]string, decision membership.Decision) (redirect.Config, []string) {
	c, ignored := Config(agent, annotations)
	if !decision.ExclusionsForbidden {
		return c, ignored
	}
	asked := Exclusions(c)
	if decision.OptOut != "" {
		asked = append(asked, "that "+decision.OptOut)
	}
	if len(asked) > 0 {
		ignored = append(ignored, "exclusions are forbidden here, so ignoring "+strings.Join(asked, "; "))
	}
	virtual := slices.DeleteFunc(c.VirtualInterfaces, func(name string) bool { return name == primaryInterface })
	return redirect.Config{IPv6: c.IPv6, DNS: c.DNS, ProbeIPv4: c.ProbeIPv4, ProbeIPv6: c.ProbeIPv6, VirtualInterfaces: virtual}, ignored
}

func listed[T any](annotation string, items []T) []string {
	if len(items) == 0 {
		return nil
	}
	return []string{fmt.Sprint(annotation, " ", items)}
}

// Config lays a pod's annotations over the agent's settings. Whatever
// cannot be read is left out and described, so a typing mistake never keeps a
// pod from being captured.
func Config(agent redirect.Config, annotations map[string]string) (redirect.Config, []string) {
	r := annotationReader{annotations: annotations}
	config := redirect.Config{
		IPv6:                 agent.IPv6,
		ProbeIPv4:            agent.ProbeIPv4,
		DNS:                  r.boolean(DNSCaptureAnnotation, agent.DNS),
		Ingress:              r.boolean(BypassInboundAnnotation, false),
		VirtualInterfaces:    readList(&r, VirtualInterfacesAnnotation, redirect.MaxInterfaces, parseInterface),
		ExcludeInterfaces:    readList(&r, ExcludeInterfacesAnnotation, redirect.MaxInterfaces, parseInterface),
		ExcludeInboundPorts:  readList(&r, ExcludeInboundPortsAnnotation, redirect.MaxPorts, parsePort),
		ExcludeOutboundPorts: readList(&r, ExcludeOutboundPortsAnnotation, redirect.MaxPorts, parsePort),
		ExcludeInboundCIDRs:  readList(&r, ExcludeInboundCIDRsAnnotation, redirect.MaxCIDRs, parseCIDR),
		ExcludeOutboundCIDRs: readList(&r, ExcludeOutboundCIDRsAnnotation, redirect.MaxCIDRs, parseCIDR),
	}
	if agent.IPv6 {
		config.ProbeIPv6 = agent.ProbeIPv6
	}
	config.ExcludeInterfaces = slices.DeleteFunc(config.ExcludeInterfaces, func(name string) bool {
		both := slices.Contains(config.VirtualInterfaces, name)
		if both {
			r.ignore(ExcludeInterfacesAnnotation, name, errors.New("it is also a virtual interface"))
		}
		return both
	})
	return config, r.ignored
}

type annotationReader struct {
	annotations map[string]string
	ignored     []string
}

func (r *annotationReader) ignore(key, text string, why error) {
	const maxDescribed = 8
	if len(r.ignored) < maxDescribed {
		r.ignored = append(r.ignored, fmt.Sprintf("annotation %s: ignoring %.64q: %.200s", key, text, why.Error()))
	}
}

func (r *annotationReader) boolean(key string, otherwise bool) bool {
	text, ok := r.annotations[key]
	if !ok {
		return otherwise
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		r.ignore(key, text, errors.New("want true or false"))
		return otherwise
	}
	return value
}

func readList[T comparable](r *annotationReader, key string, limit int, parse func(string) (T, error)) []T {
	var items []T
	for text := range strings.SplitSeq(r.annotations[key], ",") {
		text = strings.TrimSpace(text)
		if text == "" {
			continue
		}
		item, err := parse(text)
		switch {
		case err != nil:
			r.ignore(key, text, err)
		case slices.Contains(items, item):
		case len(items) == limit:
			r.ignore(key, text, fmt.Errorf("it and the rest are past the limit of %d items", limit))
			return items
		default:
			items = append(items, item)
		}
	}
	return items
}

func parseInterface(name string) (string, error) {
	return name, redirect.ValidInterfaceName(name)
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, errors.New("want a port from 1 to 65535")
	}
	return uint16(port), nil
}

func parseCIDR(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
		addr = addr.Unmap()
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, errors.New("want an address or a CIDR such as 10.0.0.0/8")
	}
	return prefix.Masked(), nil
}
