package redirect

// A pod with an AWS security group is reached through the VPC, which drops packets from the probe address. Two policy
// rules make probes take the pod's veth instead. The functions here run inside the node's namespace.

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	branchPriority = 512
	// branchProtocol labels our policy rules, so that a later process finds them. No routing daemon uses the number.
	branchProtocol = 161
)

// mayHaveBranchENIs reads the setting that AWS requires on such nodes.
func mayHaveBranchENIs() bool { return sysctl("ipv4/tcp_early_demux") == "0" }

// branchRule is a policy rule with either a destination or an incoming interface.
type branchRule struct {
	family, priority, table int
	to                      netip.Addr
	from                    string
}

func branchRuleOf(r netlink.Rule) branchRule {
	b := branchRule{family: r.Family, priority: r.Priority, table: r.Table, from: r.IifName}
	if r.Dst != nil {
		b.to, _ = netip.AddrFromSlice(r.Dst.IP)
		b.to = b.to.Unmap()
	}
	return b
}

func (b branchRule) rule(protocol uint8) *netlink.Rule {
	r := netlink.NewRule()
	r.Family, r.Priority, r.Table, r.IifName, r.Protocol = b.family, b.priority, b.table, b.from, protocol
	if b.to.IsValid() {
		r.Dst = netlink.NewIPNet(b.to.AsSlice())
	}
	return r
}

func policyRules() ([]netlink.Rule, error) {
	var all []netlink.Rule
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		rules, err := netlink.RuleList(family)
		if err != nil && !absent(err) {
			return nil, fmt.Errorf("list policy rules: %w", err)
		}
		all = append(all, rules...)
	}
	return all, nil
}

// wantedBranchRules finds the pods that have a host route in a table that an iif rule for the same veth selects.
func wantedBranchRules(pods owners, rules []netlink.Rule) (map[branchRule]bool, error) {
	want := make(map[branchRule]bool)
	for _, r := range rules {
		if len(pods) == 0 || r.IifName == "" || r.Priority < 1 || r.Table == unix.RT_TABLE_UNSPEC ||
			r.Table == unix.RT_TABLE_MAIN || r.Table == unix.RT_TABLE_LOCAL {
			continue
		}
		veth, err := netlink.LinkByName(r.IifName)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("look up %s: %w", r.IifName, err)
		}
		routes, err := netlink.RouteListFiltered(r.Family, &netlink.Route{Table: r.Table, LinkIndex: veth.Attrs().Index},
			netlink.RT_FILTER_TABLE|netlink.RT_FILTER_OIF)
		if err != nil {
			return nil, fmt.Errorf("list the routes of table %d: %w", r.Table, err)
		}
		for _, route := range routes {
			to, err := netip.ParsePrefix(route.Dst.String())
			if _, ours := pods[to.Addr()]; err == nil && ours && to.IsSingleIP() {
				want[branchRule{family: r.Family, priority: branchPriority, table: r.Table, to: to.Addr()}] = true
				want[branchRule{family: r.Family, priority: r.Priority - 1, table: unix.RT_TABLE_LOCAL, from: r.IifName}] = true
			}
		}
	}
	return want, nil
}

func syncBranchRules(pods owners) (changed bool, err error) {
	rules, err := policyRules()
	if err != nil {
		return false, err
	}
	missing, err := wantedBranchRules(pods, rules)
	if err != nil {
		return false, err
	}
	for _, r := range rules {
		switch b := branchRuleOf(r); {
		case r.Protocol != branchProtocol:
		case missing[b]:
			delete(missing, b)
		default:
			if err := netlink.RuleDel(b.rule(branchProtocol)); err != nil && !absent(err) {
				return changed, fmt.Errorf("delete policy rule %d: %w", b.priority, err)
			}
			changed = true
		}
	}
	for b := range missing {
		if err := netlink.RuleAdd(b.rule(branchProtocol)); err != nil {
			return changed, fmt.Errorf("add policy rule %d: %w", b.priority, err)
		}
		changed = true
	}
	return changed, nil
}

// deleteIstioBranchRules deletes the unlabelled twins of our rules. A request without a label takes the first rule
// that fits, so it is sent only for a twin that is listed before ours.
func deleteIstioBranchRules() error {
	rules, err := policyRules()
	unlabelled := make(map[branchRule]bool)
	for _, r := range rules {
		b := branchRuleOf(r)
		if r.Protocol == unix.RTPROT_UNSPEC {
			unlabelled[b] = true
		} else if r.Protocol == branchProtocol && unlabelled[b] {
			err = errors.Join(err, netlink.RuleDel(b.rule(unix.RTPROT_UNSPEC)))
		}
	}
	return err
}
