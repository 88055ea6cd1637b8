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
	writeList(out, "workloads", workloads(snapshot))
	writeList(out, "services", services(snapshot))
	writeList(out, "policies", policies(snapshot))
	fmt.Fprintf(out, "%s\n", object[len("{"):])
	return out.Flush()
}

func writeList[T any](out *bufio.Writer, name string, records iter.Seq[T]) {
	fmt.Fprintf(out, "%q:[\n", name)
	encoder, separator := json.NewEncoder(out), ""
	for record := range records {
		fmt.Fprint(out, separator)
		if encoder.Encode(record) != nil {
			return
		}
		separator = ","
	}
	fmt.Fprint(out, "],")
}

// Of returns the workloads, services and policies of a proxy that holds a snapshot.
func Of(s *mesh.Snapshot) Dump {
	return Dump{Workloads: slices.Collect(workloads(s)), Services: slices.Collect(services(s)), Policies: slices.Collect(policies(s))}
}

func workloads(s *mesh.Snapshot) iter.Seq[Workload] {
	return inOrder(s.Workloads(), (*mesh.Workload).UID, workloadOf)
}

func services(s *mesh.Snapshot) iter.Seq[Service] {
	return inOrder(s.Services(), func(svc *mesh.Service) string { return svc.Key }, func(svc *mesh.Service) Service { return serviceOf(svc, s.Endpoints(svc)) })
}

func policies(s *mesh.Snapshot) iter.Seq[Policy] {
	return inOrder(s.Policies(), func(p *mesh.Policy) string { return p.Key }, policyOf)
}

// inOrder sorts records by key, and converts each as it is needed.
func inOrder[From, To any](records iter.Seq[From], key func(From) string, convert func(From) To) iter.Seq[To] {
	return func(yield func(To) bool) {
		for _, record := range slices.SortedFunc(records, func(a, b From) int { return strings.Compare(key(a), key(b)) }) {
			if !yield(convert(record)) {
				return
			}
		}
	}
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
