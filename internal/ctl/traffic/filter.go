package traffic

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// WouldDeny stands for the flows that are allowed, and that a dry-run policy or audited egress would refuse.
const WouldDeny = "would-deny"

// Verdicts are those by which flows can be chosen.
var Verdicts = []string{string(flow.Allow), string(flow.Deny), string(flow.Failed), WouldDeny}

// Filter chooses flows. The zero value keeps all.
type Filter struct {
	// From and To are [NAMESPACE/]NAME of a workload or a pod, NAMESPACE/, an identity, a host, *.HOST, an address or a range.
	From, To string
	// Namespace is that of a NAME that has none. If it is empty, any will do.
	Namespace string
	Port      uint16
	Verdict   string
}

// Check reports what is wrong with the filter.
func (f Filter) Check() error {
	if f.Verdict != "" && !slices.Contains(Verdicts, f.Verdict) {
		return fmt.Errorf("--verdict %q is not one of %s", f.Verdict, strings.Join(Verdicts, ", "))
	}
	return nil
}

// Apply returns the flows that pass.
func (f Filter) Apply(all []Seen) []Seen {
	return slices.DeleteFunc(slices.Clone(all), func(s Seen) bool {
		verdict := f.Verdict == "" || f.Verdict == string(s.Verdict) || f.Verdict == WouldDeny && s.WouldDeny()
		return !verdict || f.Port != 0 && f.Port != s.Port || !f.names(f.From, s.Source) || !f.names(f.To, s.Destination, s.Service, s.Name)
	})
}

// WouldDeny reports whether the flow is allowed only until dry runs are enforced.
func (s Seen) WouldDeny() bool { return s.Verdict == flow.Allow && s.DryRun.Verdict == flow.Deny }

func (f Filter) names(text string, end flow.End, hosts ...string) bool {
	if address, err := netip.ParseAddr(text); err == nil {
		return address.Unmap() == end.Address
	}
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return prefix.Contains(end.Address)
	}
	if text == "" || text == end.Identity {
		return true
	}
	namespace, name, qualified := strings.Cut(text, "/")
	if !qualified {
		namespace, name = cmp.Or(f.Namespace, end.Namespace), text
	}
	if namespace == end.Namespace && namespace != "" && (name == "" || name == end.Workload || name == end.Pod) {
		return true
	}
	return slices.ContainsFunc(hosts, func(host string) bool {
		parent, wildcard := strings.CutPrefix(text, "*")
		return host != "" && (host == text || wildcard && strings.HasSuffix(host, parent) || strings.HasPrefix(host, name+"."+namespace+".svc."))
	})
}

// ByWorkload adds up the flows that differ only in their pods. An end with no other name keeps its address.
func ByWorkload(all []Seen) (rows []Seen) {
	at := map[flow.Key]int{}
	for _, s := range all {
		if s.Source.Workload != "" {
			s.Source.Pod, s.Source.Address = "", netip.Addr{}
		}
		if s.Destination.Workload != "" || s.Name != "" {
			s.Destination.Pod, s.Destination.Address = "", netip.Addr{}
		}
		if s.Destination.Workload != "" {
			s.Service = ""
		}
		if i, ok := at[s.Key]; ok {
			rows[i].Add(s.Counts)
		} else {
			at[s.Key], rows = len(rows), append(rows, s)
		}
	}
	return rows
}
