package live

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/admin"
)

// Expected returns the dump of a proxy that holds a snapshot.
func Expected(snapshot *mesh.Snapshot) (*Dump, error) {
	var page bytes.Buffer
	if err := admin.DumpMesh(&page, snapshot); err != nil {
		return nil, err
	}
	dump := new(Dump)
	return dump, json.Unmarshal(page.Bytes(), dump)
}

// Record names a workload, service or policy of a dump.
type Record struct {
	// Kind is "workload", "service" or "policy".
	Kind            string
	Namespace, Name string
}

func (r Record) String() string { return r.Kind + " " + r.Namespace + "/" + r.Name }

// Records describes what a dump holds, so that equal content has equal text.
func (d *Dump) Records() map[Record]string {
	parts := map[Record][]string{}
	add := func(r Record, content ...any) { parts[r] = append(parts[r], fmt.Sprintln(content...)) }
	for _, w := range d.Workloads {
		add(Record{"workload", w.Namespace, w.Name}, w.IPs, w.Protocol, w.Status, w.ServiceAccount, w.Waypoint, slices.Sorted(slices.Values(w.Policies)))
	}
	for _, s := range d.Services {
		add(Record{"service", s.Namespace, s.Name}, s.Hostname, slices.Sorted(slices.Values(s.VIPs)), s.Ports, s.Waypoint, s.Endpoints)
	}
	for _, p := range d.Policies {
		add(Record{"policy", p.Namespace, p.Name}, p.Scope, p.Action, p.DryRun, p.Rules)
	}
	records := make(map[Record]string, len(parts))
	for r, texts := range parts {
		slices.Sort(texts)
		records[r] = fmt.Sprint(texts)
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
