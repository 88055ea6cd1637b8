package admin

import (
	"bufio"
	"encoding/json"
	"io"
	"iter"
	"net/netip"
	"runtime"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/version"
)

// Pod is one pod's entry in the config dump.
type Pod struct {
	// State is Pending or Up.
	State       string      `json:"state"`
	Info        PodInfo     `json:"info"`
	Connections Connections `json:"connections"`
}

// The states of a Pod.
const (
	Pending = "Pending"
	Up      = "Up"
)

// PodInfo names a pod.
type PodInfo struct {
	Name           string `json:"name"`
	Namespace      string `json:"namespace"`
	ServiceAccount string `json:"serviceAccount"`
}

// Connections are a pod's open connections.
type Connections struct {
	Inbound  []Connection `json:"inbound"`
	Outbound []Connection `json:"outbound"`
}

// Connection is one open connection.
type Connection struct {
	Source netip.AddrPort `json:"src"`
	// Original is the address that an outbound client dialled, or the host in
	// an inbound request's forwarded header.
	Original string `json:"originalDst,omitempty"`
	// Actual is the next hop, or the application.
	Actual netip.AddrPort `json:"actualDst"`
	// Protocol is a mesh.Protocol's name.
	Protocol string `json:"protocol"`
}

// writeDump streams the dump, which for a large mesh is several times the size
// of the store.
func (s *Server) writeDump(out io.Writer) error {
	snapshot := s.opts.Store.Snapshot()
	d := beginDump(out, snapshot)

	pods := map[string]Pod{}
	for uid, pod := range s.opts.Pods() {
		pod.Connections = Connections{list(pod.Connections.Inbound), list(pod.Connections.Outbound)}
		pods[uid] = pod
	}
	d.text(`,"certificates":`)
	d.value(list(s.opts.Certificates()))
	d.text(`,"workloadState":`)
	d.value(pods)
	d.text(`,"config":`)
	d.value(s.opts.Config)
	d.text(`,"version":`)
	d.value(map[string]string{"product": "ambientd", "version": version.String(), "goVersion": runtime.Version()})
	return d.finish()
}

// DumpMesh writes the workloads, services and policies of a snapshot as a config dump has them.
func DumpMesh(out io.Writer, snapshot *mesh.Snapshot) error { return beginDump(out, snapshot).finish() }

func beginDump(out io.Writer, snapshot *mesh.Snapshot) *dumper {
	d := &dumper{out: bufio.NewWriterSize(out, 32<<10)}
	d.encoder = json.NewEncoder(d.out)
	d.text(`{"workloads":`)
	dumpList(d, snapshot.Workloads(), (*mesh.Workload).UID, dumpWorkload)
	d.text(`,"services":`)
	dumpList(d, snapshot.Services(), func(s *mesh.Service) string { return s.Key },
		func(s *mesh.Service) serviceDump { return dumpService(s, snapshot.Endpoints(s)) })
	d.text(`,"policies":`)
	dumpList(d, snapshot.Policies(), func(p *mesh.Policy) string { return p.Key }, dumpPolicy)
	return d
}

func (d *dumper) finish() error {
	d.text("}\n")
	if d.err != nil {
		return d.err
	}
	return d.out.Flush()
}

// dumper keeps its first error, and writes nothing after it.
type dumper struct {
	out     *bufio.Writer
	encoder *json.Encoder
	err     error
}

func (d *dumper) text(s string) {
	if d.err == nil {
		_, d.err = d.out.WriteString(s)
	}
}

func (d *dumper) value(v any) {
	if d.err == nil {
		d.err = d.encoder.Encode(v)
	}
}

func dumpList[R, D any](d *dumper, records iter.Seq[R], key func(R) string, dump func(R) D) {
	d.text("[\n")
	for i, record := range slices.SortedFunc(records, func(a, b R) int { return strings.Compare(key(a), key(b)) }) {
		if i > 0 {
			d.text(",")
		}
		d.value(dump(record))
	}
	d.text("]")
}

// list makes an empty list [] in JSON, not null.
func list[T any](s []T) []T {
	if s == nil {
		return []T{}
	}
	return s
}

func mapList[From, To any](from []From, f func(From) To) []To {
	to := make([]To, len(from))
	for i, v := range from {
		to[i] = f(v)
	}
	return to
}

// camel turns an enum's WORKLOAD_SELECTOR into the dump's WorkloadSelector.
func camel(name string) string {
	var b strings.Builder
	for word := range strings.SplitSeq(name, "_") {
		b.WriteString(word[:1] + strings.ToLower(word[1:]))
	}
	return b.String()
}

func either(first bool, a, b string) string {
	if first {
		return a
	}
	return b
}
