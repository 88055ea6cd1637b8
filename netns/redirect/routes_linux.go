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

// Both backends deliver packets with ReturnMark locally, through the same rule and table as Istio. The functions here
// run inside the namespace.
const (
	returnPriority = 32764
	returnTable    = 100
)

func returnRule(family int) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table, r.Mark, r.Mask = family, returnPriority, returnTable, ReturnMark, new(uint32(MarkMask))
	return r
}

func returnRoute(family int) *netlink.Route {
	everything := &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}
	if family == unix.AF_INET6 {
		everything = &net.IPNet{IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)}
	}
	return &netlink.Route{Dst: everything, LinkIndex: loopbackIndex, Table: returnTable, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST}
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

func addRoutes(rt *netlink.Handle, c Config) error {
	if err := rt.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		return fmt.Errorf("set lo up: %w", err)
	}
	for _, family := range c.families() {
		rule, route, err := hasRoutes(rt, family)
		if err == nil && !route {
			err = rt.RouteReplace(returnRoute(family))
		}
		if err == nil && !rule {
			err = rt.RuleAdd(returnRule(family))
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the %s route and policy rule for table %d: %w", familyName(family), returnTable, err)
		}
	}
	return nil
}

func verifyRoutes(rt *netlink.Handle, c Config) error {
	for _, family := range c.families() {
		switch rule, route, err := hasRoutes(rt, family); {
		case err != nil:
			return err
		case !rule:
			return drift("the %s policy rule is missing", familyName(family))
		case !route:
			return drift("the %s route in table %d is missing", familyName(family), returnTable)
		}
	}
	return nil
}

func hasRoutes(rt *netlink.Handle, family int) (rule, route bool, err error) {
	rules, err := rt.RuleList(family)
	if err != nil {
		return false, false, fmt.Errorf("list policy rules: %w", err)
	}
	rule = slices.ContainsFunc(rules, func(r netlink.Rule) bool {
		return r.Priority == returnPriority && r.Table == returnTable && r.Mark == ReturnMark &&
			r.Mask != nil && *r.Mask == MarkMask && !r.Invert && r.Src == nil && r.Dst == nil && r.IifName == ""
	})
	routes, err := rt.RouteListFiltered(family, returnRoute(family),
		netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE|netlink.RT_FILTER_OIF|netlink.RT_FILTER_DST)
	if err != nil {
		return false, false, fmt.Errorf("list routes: %w", err)
	}
	return rule, len(routes) > 0, nil
}

func removeRoutes(rt *netlink.Handle) error {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		// Istio can leave the rule more than once.
		err := rt.RuleDel(returnRule(family))
		for err == nil {
			err = rt.RuleDel(returnRule(family))
		}
		if absent(err) {
			err = rt.RouteDel(returnRoute(family))
		}
		if err != nil && !absent(err) {
			return fmt.Errorf("delete the %s route and policy rule for table %d: %w", familyName(family), returnTable, err)
		}
	}
	return nil
}

// absent reports whether err says that an object, or the kernel's support for its kind, is not there.
func absent(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno == unix.ENOENT || errno == unix.ESRCH || errno == unix.EAFNOSUPPORT || errno == unix.EOPNOTSUPP
}
