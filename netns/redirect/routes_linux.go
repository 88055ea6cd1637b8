package redirect

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Our routing table delivers everything locally. Two policy rules lead to it:
//
//   - Packets with ReturnMark, which are for a socket of the proxy's that has a client's address.
//   - Packets that NAT has sent to loopback, from a socket that is bound to an interface. Such a socket takes only
//     routes through its interface, so the table has a route through each.
//
// The rules stay ahead of all the pod's own, and are as late as that allows, because the kernel numbers a new rule
// by the first one that it finds. The functions here run inside the namespace.
const (
	ownTable     = 0x539111
	lastPriority = 32764
	// istioTable is also that of our first release. A pod may have routes of its own there.
	istioTable = 100
)

var bothFamilies = []int{unix.AF_INET, unix.AF_INET6}

func returnRule(family, table, priority int) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table, r.Mark, r.Mask = family, priority, table, ReturnMark, new(uint32(MarkMask))
	return r
}

func loopbackRule(family, priority int) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table = family, priority, ownTable
	r.Dst = &net.IPNet{IP: net.IPv4(127, 0, 0, 0), Mask: net.CIDRMask(8, 32)}
	if family == unix.AF_INET6 {
		r.Dst = netlink.NewIPNet(net.IPv6loopback)
	}
	return r
}

func localRoute(family, table, device int) *netlink.Route {
	everything := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	if family == unix.AF_INET6 {
		everything = &net.IPNet{IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}
	}
	route := &netlink.Route{Dst: everything, LinkIndex: device, Table: table, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST}
	if table == ownTable {
		route.Priority = device
	}
	return route
}

// sysctl reads a key under net/, and gives "" if the kernel lacks it.
func sysctl(key string) string {
	value, _ := os.ReadFile("/proc/sys/net/" + key)
	return strings.TrimSpace(string(value))
}

func hasIPv6() bool { return sysctl("ipv6/conf/lo/disable_ipv6") == "0" }

func (c Config) families() []int {
	if c.IPv6 && hasIPv6() {
		return []int{unix.AF_INET, unix.AF_INET6}
	}
	return []int{unix.AF_INET}
}

func familyName(family int) string {
	if family == unix.AF_INET6 {
		return "IPv6"
	}
	return "IPv4"
}

// routing is what a namespace has for one family.
type routing struct {
	family int
	ours   []netlink.Rule
	istios int // istio-cni can leave its rule more than once
	// first is the latest priority that is ahead of the pod's own rules.
	first  int
	routes []netlink.Route
}

func readRouting(rt *netlink.Handle, family int) (routing, error) {
	r := routing{family: family, first: lastPriority}
	rules, err := rt.RuleList(family)
	if err != nil {
		return r, fmt.Errorf("list policy rules: %w", err)
	}
	for _, rule := range rules {
		switch {
		case rule.Table == ownTable:
			r.ours = append(r.ours, rule)
		case rule.Table == istioTable && rule.Priority == lastPriority && isReturnRule(rule):
			r.istios++
		case rule.Priority > 0:
			r.first = min(r.first, rule.Priority-1)
		}
	}
	r.routes, err = rt.RouteListFiltered(family, &netlink.Route{Table: ownTable}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return r, fmt.Errorf("list routes: %w", err)
	}
	return r, nil
}

func isReturnRule(r netlink.Rule) bool {
	return r.Mark == ReturnMark && r.Mask != nil && *r.Mask == MarkMask && !r.Invert && r.Src == nil && r.Dst == nil && r.IifName == ""
}

func isLoopbackRule(r netlink.Rule) bool { return r.Dst != nil && r.Dst.IP.IsLoopback() && !r.Invert }

// hasRules reports whether both of our rules are there, at that priority or ahead of it.
func (r routing) hasRules(priority int) bool {
	has := func(is func(netlink.Rule) bool) bool {
		return slices.ContainsFunc(r.ours, func(rule netlink.Rule) bool { return is(rule) && rule.Priority <= priority })
	}
	return has(isReturnRule) && has(isLoopbackRule)
}

// unrouted returns lo and the interfaces with an address, less those that have their route.
func (r routing) unrouted(rt *netlink.Handle) ([]int, error) {
	addrs, err := rt.AddrList(nil, r.family)
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	devices := []int{loopbackIndex}
	for _, addr := range addrs {
		// An IPv6 address that has been kept on an interface that is down is tentative.
		if addr.Scope == unix.RT_SCOPE_UNIVERSE && addr.Flags&unix.IFA_F_TENTATIVE == 0 && !slices.Contains(devices, addr.LinkIndex) {
			devices = append(devices, addr.LinkIndex)
		}
	}
	return slices.DeleteFunc(devices, func(device int) bool {
		return slices.ContainsFunc(r.routes, func(route netlink.Route) bool { return route.Type == unix.RTN_LOCAL && route.LinkIndex == device })
	}), nil
}

func addRoutes(rt *netlink.Handle, c Config) error {
	if err := rt.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		return fmt.Errorf("set lo up: %w", err)
	}
	for _, family := range c.families() {
		r, err := readRouting(rt, family)
		if err == nil {
			err = r.complete(rt)
		}
		if err != nil {
			return fmt.Errorf("add the %s routes and policy rules for table %d: %w", familyName(family), ownTable, err)
		}
	}
	return nil
}

func (r routing) complete(rt *netlink.Handle) error {
	devices, err := r.unrouted(rt)
	if err != nil {
		return err
	}
	for _, device := range devices {
		err := rt.RouteReplace(localRoute(r.family, ownTable, device))
		if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.ENETDOWN) {
			return err
		}
	}
	if !r.hasRules(r.first) {
		for _, rule := range []*netlink.Rule{returnRule(r.family, ownTable, r.first), loopbackRule(r.family, r.first)} {
			if err := rt.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
				return err
			}
		}
		if err := r.deleteRules(rt, func(rule netlink.Rule) bool { return rule.Priority != r.first }); err != nil {
			return err
		}
	}
	if r.istios == 0 {
		return nil
	}
	// Legacy rules outlast ours, and will need istio-cni's route then.
	if legacy, err := hasLegacyIstio(); err != nil || legacy {
		return err
	}
	return r.deleteIstios(rt)
}

func verifyRoutes(rt *netlink.Handle, c Config) error {
	for _, family := range c.families() {
		r, err := readRouting(rt, family)
		if err != nil {
			return err
		}
		devices, err := r.unrouted(rt)
		switch name := familyName(family); {
		case err != nil:
			return err
		case !r.hasRules(lastPriority):
			return drift("an %s policy rule is missing", name)
		case slices.Contains(devices, loopbackIndex):
			return drift("the %s route in table %d is missing", name, ownTable)
		case len(devices) > 0:
			return fmt.Errorf("%w: an interface has gained an %s address", ErrOutgrown, name)
		case !r.hasRules(r.first):
			return fmt.Errorf("%w: an %s policy rule has come ahead of ours", ErrOutgrown, name)
		}
	}
	return nil
}

// removeRoutes removes ours and istio-cni's.
func removeRoutes(rt *netlink.Handle) error {
	return inBothFamilies(rt, func(r routing) error { return errors.Join(r.deleteIstios(rt), r.deleteOurs(rt)) })
}

// yieldRoutes removes ours where istio-cni's are there to do their work.
func yieldRoutes(rt *netlink.Handle) error {
	return inBothFamilies(rt, func(r routing) error {
		if r.istios == 0 {
			return nil
		}
		r.routes = slices.DeleteFunc(r.routes, isDemuxRecord) // Its NAT needs the setting as ours did.
		return r.deleteOurs(rt)
	})
}

func inBothFamilies(rt *netlink.Handle, remove func(routing) error) error {
	for _, family := range bothFamilies {
		r, err := readRouting(rt, family)
		if err == nil {
			err = remove(r)
		}
		if err != nil && !absent(err) {
			return fmt.Errorf("delete the %s routes and policy rules: %w", familyName(family), err)
		}
	}
	return nil
}

func (r routing) deleteOurs(rt *netlink.Handle) error {
	for _, route := range r.routes {
		if err := rt.RouteDel(&route); err != nil && !absent(err) {
			return err
		}
	}
	return r.deleteRules(rt, func(netlink.Rule) bool { return true })
}

func (r routing) deleteRules(rt *netlink.Handle, which func(netlink.Rule) bool) error {
	for _, rule := range r.ours {
		if !which(rule) {
			continue
		}
		rule.Family = r.family
		if err := rt.RuleDel(&rule); err != nil && !absent(err) {
			return err
		}
	}
	return nil
}

// deleteIstios deletes the route first, since only the rule shows that it is not the pod's own.
func (r routing) deleteIstios(rt *netlink.Handle) error {
	if r.istios == 0 {
		return nil
	}
	if err := rt.RouteDel(localRoute(r.family, istioTable, loopbackIndex)); err != nil && !absent(err) {
		return err
	}
	for range r.istios {
		if err := rt.RuleDel(returnRule(r.family, istioTable, lastPriority)); err != nil && !absent(err) {
			return err
		}
	}
	return nil
}

// absent reports whether err says that an object, or the kernel's support for its kind, is not there.
func absent(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno == unix.ENOENT || errno == unix.ESRCH || errno == unix.EAFNOSUPPORT || errno == unix.EOPNOTSUPP
}
