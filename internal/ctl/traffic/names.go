package traffic

import (
	"cmp"
	"net/netip"

	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// nameEnded names the outside addresses of old connections that have ended. Their lookups predate the enrolment too,
// and the next will be like one that was seen for that port: the workload's own, or else another in its namespace.
func nameEnded(flows []Seen) []Seen {
	type lookup struct {
		namespace, workload string
		server              netip.AddrPort
	}
	server := func(f Seen) netip.AddrPort { return netip.AddrPortFrom(f.Destination.Address, f.Port) }
	own := func(f Seen) lookup { return lookup{f.Source.Namespace, f.Source.Workload, server(f)} }
	shared := func(f Seen) lookup { return lookup{f.Source.Namespace, "", server(f)} }
	names := map[lookup]string{}
	for _, f := range flows {
		if f.Name != "" && !f.Unverified && f.Verdict == flow.Allow {
			// Of several names, each reading must pick the same.
			names[own(f)], names[shared(f)] = max(names[own(f)], f.Name), max(names[shared(f)], f.Name)
		}
	}
	// A connection whose name came later has left a nameless flow behind, which now joins its other.
	named, at := flows[:0], map[flow.Key]int{}
	for _, f := range flows {
		if f.Old && f.Outside {
			if f.Open == 0 && f.Name == "" {
				f.Name = cmp.Or(names[own(f)], names[shared(f)])
			}
			if i, ok := at[f.Key]; ok {
				named[i].Add(f.Counts)
				continue
			}
			at[f.Key] = len(named)
		}
		named = append(named, f)
	}
	return named
}
