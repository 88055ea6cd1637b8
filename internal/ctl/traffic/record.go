package traffic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// Record is the tables of all proxies, with each connection in it once.
type Record struct {
	Flows    []Seen     `json:"flows"`
	Coverage []Coverage `json:"coverage"`
	// Gaps are the proxies whose flows are missing.
	Gaps []Gap `json:"gaps,omitempty"`

	// nodes are those whose tables were read.
	nodes []string
}

// Seen is a flow, and the node whose proxy reports it.
type Seen struct {
	flow.Flow
	Node string `json:"node"`
}

// Coverage is that of one node.
type Coverage struct {
	flow.Coverage
	Node string `json:"node"`
}

// Gap says why a proxy gave no table.
type Gap struct {
	Proxy live.Instance `json:"-"`
	Node  string        `json:"node"`
	Why   string        `json:"why"`
	// Unrecorded says that it keeps none, and has not merely failed to answer.
	Unrecorded bool `json:"-"`
}

// ReadRecord reads the flows that have an end in a namespace and were open within a time. "" and 0 read all.
// It fails only if no proxy answers.
func ReadRecord(ctx context.Context, mesh *live.Mesh, namespace string, within time.Duration) (*Record, error) {
	parts, err := mesh.Parts(ctx)
	if err != nil {
		return nil, err
	}
	r, answered := &Record{Flows: []Seen{}, Coverage: []Coverage{}}, false
	var failures []error
	for _, a := range live.Ask(ctx, live.Serving(parts.Proxies), func(ctx context.Context, in live.Instance) (flow.Table, error) {
		return mesh.Flows(ctx, in, namespace, within)
	}) {
		switch {
		case errors.Is(a.Err, errors.ErrUnsupported):
			r.Gaps = append(r.Gaps, Gap{a.Instance, a.Node, fmt.Sprintf("%s records no flows: it is ztunnel, or an earlier release", a.Instance), true})
		case a.Err != nil:
			r.Gaps, failures = append(r.Gaps, Gap{a.Instance, a.Node, a.Err.Error(), false}), append(failures, a.Err)
			continue
		case a.Value.Limit == 0:
			r.Gaps = append(r.Gaps, Gap{a.Instance, a.Node, fmt.Sprintf("%s has MAX_FLOWS=0", a.Instance), true})
		default:
			r.add(a.Node, a.Value, namespace)
		}
		answered = true
	}
	if !answered {
		return nil, errors.Join(errors.New(`no proxy answers: see "ambientctl doctor"`), errors.Join(failures...))
	}
	r.Flows = nameEnded(r.Flows)
	r.merge()
	return r, nil
}

func (r *Record) add(node string, table flow.Table, namespace string) {
	r.nodes = append(r.nodes, node)
	for _, f := range table.Flows {
		r.Flows = append(r.Flows, Seen{f, node})
	}
	for _, c := range table.Coverage {
		if namespace == "" || c.Namespace == namespace {
			r.Coverage = append(r.Coverage, Coverage{c, node})
		}
	}
}

// merge keeps the server's report of what both ends report, since only that knows the policy.
func (r *Record) merge() {
	type origin struct {
		address  netip.Addr
		identity string
	}
	clients := map[origin]flow.End{}
	for _, f := range r.Flows {
		if !f.Inbound {
			clients[origin{f.Source.Address, f.Source.Identity}] = f.Source
		}
	}
	type pair struct {
		from, to, service string
		port              uint16
		mutualTLS, old    bool
		verdict           flow.Verdict
	}
	name := func(e flow.End) string { return e.Namespace + "/" + e.Pod }
	direct := func(f Seen) pair {
		return pair{from: name(f.Source), to: name(f.Destination), port: f.Port, mutualTLS: f.MutualTLS, verdict: f.Verdict}
	}
	// The client of an old connection knows only the service that it dialled.
	byService := func(f Seen) pair { return pair{from: name(f.Source), service: f.Service, old: f.Old} }
	served := map[pair]bool{}
	for i := range r.Flows {
		f := &r.Flows[i]
		if !f.Inbound {
			continue
		}
		// A short-lived pod can connect before the server's proxy has heard of it.
		if known, ok := clients[origin{f.Source.Address, f.Source.Identity}]; ok && f.Source.Pod == "" && f.MutualTLS {
			f.Source = known
		}
		served[direct(*f)], served[byService(*f)] = true, true
	}
	r.Flows = slices.DeleteFunc(r.Flows, func(f Seen) bool {
		return !f.Inbound && !f.Outside && (served[direct(f)] || f.Old && f.Service != "" && served[byService(f)])
	})
	slices.SortFunc(r.Flows, func(a, b Seen) int {
		return cmp.Or(cmp.Compare(a.From(), b.From()), cmp.Compare(a.To(), b.To()), cmp.Compare(a.Port, b.Port), a.First.Compare(b.First),
			cmp.Compare(a.Source.Pod, b.Source.Pod), a.Source.Address.Compare(b.Source.Address), a.Destination.Address.Compare(b.Destination.Address))
	})
	slices.SortFunc(r.Coverage, func(a, b Coverage) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Node, b.Node))
	})
}

// From names the source: as NAMESPACE/WORKLOAD, by its identity, or by its address.
func (s Seen) From() string {
	if s.Source.Workload != "" {
		return s.Source.Namespace + "/" + s.Source.Workload
	}
	return cmp.Or(s.Source.Identity, s.Source.Address.String())
}

// To names the destination: as NAMESPACE/WORKLOAD, by a host, or by its address.
func (s Seen) To() string {
	if s.Destination.Workload != "" {
		return s.Destination.Namespace + "/" + s.Destination.Workload
	}
	return cmp.Or(s.Name, s.Service, s.Destination.Address.String())
}

// Losses says what the tables have had no room for, one line for each namespace.
func (r *Record) Losses() (lines []string) {
	var all []flow.Coverage
	for _, c := range r.Coverage {
		switch last := len(all) - 1; {
		case c.Forgotten == 0:
		case last < 0 || all[last].Namespace != c.Namespace:
			all = append(all, c.Coverage)
		default:
			all[last].Forgotten += c.Forgotten
			all[last].ForgottenUntil = slices.MaxFunc([]time.Time{all[last].ForgottenUntil, c.ForgottenUntil}, time.Time.Compare)
		}
	}
	for _, c := range all {
		lines = append(lines, fmt.Sprintf("%d flows of namespace %s were forgotten for lack of room, the last of them open at %s; MAX_FLOWS sets the room",
			c.Forgotten, c.Namespace, c.ForgottenUntil.UTC().Format(time.RFC3339)))
	}
	return lines
}
