package dump

import (
	"encoding/json"
	"slices"
	"strings"
)

// Record names a workload, service or policy of a dump.
type Record struct {
	// Kind is "workload", "service" or "policy".
	Kind            string
	Namespace, Name string
}

func (r Record) String() string { return r.Kind + " " + r.Namespace + "/" + r.Name }

// Records describes what decides a connection, so that equal content has equal text in either product's dump.
func (d Dump) Records() map[Record]string {
	parts := map[Record][]string{}
	add := func(r Record, content ...any) {
		text, _ := json.Marshal(content) // It came from JSON, or is made for it.
		parts[r] = append(parts[r], string(text))
	}
	for _, w := range d.Workloads {
		add(Record{"workload", w.Namespace, w.Name}, list(w.IPs), w.Protocol, w.Status, w.ServiceAccount, w.Waypoint, slices.Sorted(slices.Values(w.Policies)))
	}
	for _, s := range d.Services {
		ports := map[string]map[uint16]uint16{}
		for uid, e := range s.Endpoints {
			ports[uid] = e.Ports
		}
		add(Record{"service", s.Namespace, s.Name}, s.Hostname, slices.Sorted(slices.Values(s.VIPs)), s.Ports, s.Waypoint, ports)
	}
	for _, p := range d.Policies {
		add(Record{"policy", p.Namespace, p.Name}, p.Scope, p.Action, p.DryRun, list(p.Rules))
	}
	records := make(map[Record]string, len(parts))
	for r, texts := range parts {
		slices.Sort(texts)
		records[r] = strings.Join(texts, "")
	}
	return records
}

// Differences lists the records that matter and that are not the same on both sides.
func Differences(want, have map[Record]string, matters func(Record) bool) (out []string) {
	for r, content := range want {
		if held, ok := have[r]; !ok && matters(r) {
			out = append(out, "lacks "+r.String())
		} else if held != content && matters(r) {
			out = append(out, "has another version of "+r.String())
		}
	}
	for r := range have {
		if _, ok := want[r]; !ok && matters(r) {
			out = append(out, "still has "+r.String())
		}
	}
	slices.Sort(out)
	return out
}
