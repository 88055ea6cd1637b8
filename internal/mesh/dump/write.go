package dump

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
)

// Write writes a Dump one record at a time, since that of a large mesh is several times the size of the snapshot.
// It changes local.Pods.
func Write(w io.Writer, snapshot *mesh.Snapshot, local Local) error {
	local.Certificates = list(local.Certificates)
	for uid, pod := range local.Pods {
		pod.Connections = Connections{list(pod.Connections.Inbound), list(pod.Connections.Outbound)}
		local.Pods[uid] = pod
	}
	object, err := json.Marshal(local)
	if err != nil {
		return err
	}
	// Flush returns the first error of any write.
	out := bufio.NewWriterSize(w, 32<<10)
	fmt.Fprint(out, "{")
	writeList(out, "workloads", snapshot.Workloads(), (*mesh.Workload).UID, workloadOf)
	writeList(out, "services", snapshot.Services(), func(s *mesh.Service) string { return s.Key }, servicesOf(snapshot))
	writeList(out, "policies", snapshot.Policies(), func(p *mesh.Policy) string { return p.Key }, policyOf)
	fmt.Fprintf(out, "%s\n", object[len("{"):])
	return out.Flush()
}

func writeList[From, To any](out *bufio.Writer, name string, records iter.Seq[From], key func(From) string, convert func(From) To) {
	fmt.Fprintf(out, "%q:[\n", name)
	encoder := json.NewEncoder(out)
	for i, record := range slices.SortedFunc(records, func(a, b From) int { return strings.Compare(key(a), key(b)) }) {
		if i > 0 {
			fmt.Fprint(out, ",")
		}
		if err := encoder.Encode(convert(record)); err != nil {
			return
		}
	}
	fmt.Fprint(out, "],")
}

// Of returns, in any order, the workloads, services and policies of a proxy that holds a snapshot.
func Of(s *mesh.Snapshot) Dump {
	return Dump{
		Workloads: mapList(slices.Collect(s.Workloads()), workloadOf),
		Services:  mapList(slices.Collect(s.Services()), servicesOf(s)),
		Policies:  mapList(slices.Collect(s.Policies()), policyOf),
	}
}

func servicesOf(snapshot *mesh.Snapshot) func(*mesh.Service) Service {
	return func(s *mesh.Service) Service { return serviceOf(s, snapshot.Endpoints(s)) }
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
