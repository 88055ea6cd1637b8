package vm

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/netns/redirect"
)

// readCapture turns Istio's capture settings into rules.
func (m *Machine) readCapture(s settings) error {
	var faults []error
	list := func(name string) []string {
		return strings.FieldsFunc(s[name], func(r rune) bool { return r == ',' || r == ' ' })
	}
	ports := func(name string) (ports []uint16) {
		for _, item := range list(name) {
			port, err := strconv.ParseUint(item, 10, 16)
			if err != nil || port == 0 {
				faults = append(faults, fmt.Errorf("%s: %q is not a port", name, item))
			}
			ports = append(ports, uint16(port))
		}
		return ports
	}
	flag := func(name string) bool {
		on, err := strconv.ParseBool(s.fallback(name, "true"))
		if err != nil {
			faults = append(faults, fmt.Errorf("%s: want true or false", name))
		}
		s[name] = strconv.FormatBool(on)
		return on
	}
	// SSH is always left out, so that a proxy which is down cannot lock the operator out. So are metrics and health.
	inbound := append(ports("ISTIO_LOCAL_EXCLUDE_PORTS"), 22, 15020, 15021)
	slices.Sort(inbound)
	m.Rules = redirect.Config{
		IPv6:                 flag("IPV6_ENABLED"),
		DNS:                  flag("ISTIO_META_DNS_CAPTURE"),
		ExcludeInboundPorts:  slices.Compact(inbound),
		ExcludeOutboundPorts: ports("ISTIO_LOCAL_OUTBOUND_PORTS_EXCLUDE"),
		ExcludeInterfaces:    list("ISTIO_EXCLUDE_INTERFACES"),
	}
	for _, item := range list("ISTIO_SERVICE_EXCLUDE_CIDR") {
		prefix, err := netip.ParsePrefix(item)
		if err != nil {
			faults = append(faults, fmt.Errorf("ISTIO_SERVICE_EXCLUDE_CIDR: %q is not a CIDR", item))
		}
		m.Rules.ExcludeOutboundCIDRs = append(m.Rules.ExcludeOutboundCIDRs, prefix.Masked())
	}
	for _, name := range []string{"ISTIO_INBOUND_PORTS", "ISTIO_SERVICE_CIDR"} {
		if value, set := s[name]; set && value != "*" {
			m.Warnings = append(m.Warnings, name+" is read as *: everything that is not excluded is captured")
		}
	}
	if err := errors.Join(faults...); err != nil {
		return err
	}
	return m.Rules.Validate()
}
