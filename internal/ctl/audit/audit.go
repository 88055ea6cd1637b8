// Package audit lists all traffic that is not in mutual TLS or not under policy, and why. It does no I/O.
package audit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Kind is a way in which traffic escapes. Scripts rely on its value.
type Kind string

// The kinds, in the order of a report.
const (
	Unknown        Kind = "Unknown"
	PodOutside     Kind = "PodOutside"
	Exclusion      Kind = "Exclusion"
	OldConnections Kind = "OldConnections"
	PermissivePort Kind = "PermissivePort"
	NoPolicy       Kind = "NoPolicy"
	NotAsWritten   Kind = "NotAsWritten"
	OpenEgress     Kind = "OpenEgress"
	PlaintextFlow  Kind = "PlaintextFlow"
	ProbePort      Kind = "ProbePort"
	UDP            Kind = "UDP"
)

// Kinds lists every Kind.
var Kinds = []Kind{Unknown, PodOutside, Exclusion, OldConnections, PermissivePort, NoPolicy, NotAsWritten, OpenEgress, PlaintextFlow, ProbePort, UDP}

// Title says what a kind's items have in common.
func (k Kind) Title() string {
	return map[Kind]string{
		Unknown:        "What could not be checked",
		PodOutside:     "Pods outside the mesh, with no mutual TLS and no policy",
		Exclusion:      "Traffic that annotations exclude from both",
		OldConnections: "Plaintext connections that predate the enrolment",
		PermissivePort: "Ports that take plaintext",
		NoPolicy:       "Workloads that no ALLOW policy protects",
		NotAsWritten:   "Objects that have less effect than they ask for",
		OpenEgress:     "Egress that is not restricted",
		PlaintextFlow:  "Flows that were seen in plaintext",
		ProbePort:      "Ports on which the node skips policy",
		UDP:            "UDP and SCTP, which the mesh does not carry",
	}[k]
}

// Item is one finding. Replicas share it.
type Item struct {
	Kind    Kind   `json:"kind"`
	Subject string `json:"subject"`
	Why     string `json:"why"`
}

// Report is an audit's result.
type Report struct {
	// Enrolled of all Pods are in the mesh, and in order.
	Enrolled int    `json:"enrolled"`
	Pods     int    `json:"pods"`
	Items    []Item `json:"items"`
}

type auditor struct {
	*explain.World
	nodes map[string]health.Node
	items map[Item]bool
}

func (a *auditor) add(kind Kind, subject, format string, args ...any) {
	a.items[Item{kind, subject, fmt.Sprintf(format, args...)}] = true
}

// Of audits the pods of a status report, and the flows of a record.
func Of(world *explain.World, status *health.Report, record *traffic.Record) *Report {
	a := &auditor{world, map[string]health.Node{}, map[Item]bool{}}
	for _, node := range status.Nodes {
		a.nodes[node.Name] = node
	}
	r := &Report{Pods: len(status.Pods)}
	for _, pod := range status.Pods {
		if a.pod(pod) {
			r.Enrolled++
		}
	}
	for _, f := range status.Findings {
		if f.Code == health.NotAsWritten {
			a.add(NotAsWritten, f.Subject, "%s", f.Cause)
		} else if f.Severity == health.Problem && !strings.HasPrefix(f.Subject, "pod ") {
			a.add(Unknown, f.Subject, "%s", f.Cause)
		}
	}
	a.flows(record)
	r.Items = slices.AppendSeq([]Item{}, maps.Keys(a.items))
	slices.SortFunc(r.Items, func(x, y Item) int {
		return cmp.Or(slices.Index(Kinds, x.Kind)-slices.Index(Kinds, y.Kind), cmp.Compare(x.Subject, y.Subject), cmp.Compare(x.Why, y.Why))
	})
	return r
}

// pod reports whether the pod is in the mesh.
func (a *auditor) pod(pod health.Pod) bool {
	object, subject := a.Pod(pod.String()), pod.String()
	var w *mesh.Workload
	if object != nil {
		w = a.Workload(object)
	}
	if w != nil {
		subject = w.Namespace + "/" + w.WorkloadName
	}
	switch {
	case !pod.Membership.Member:
		a.add(PodOutside, subject, "%s", pod.Membership.Detail)
		return false
	case pod.Problem != "":
		a.add(PodOutside, pod.String(), "%s", pod.Problem)
		return false
	case w == nil: // It has no address yet, and so no traffic.
		return true
	}
	for _, exclusion := range pod.Exclusions {
		a.add(Exclusion, subject, "%s", exclusion)
	}
	if len(pod.Plaintext) > 0 {
		a.add(OldConnections, pod.String(), "%d open, such as %s with %s", pod.PlaintextConnections, pod.Plaintext[0].Local, pod.Plaintext[0].Remote)
	}
	if why := a.PlaintextPorts(w); why != "" {
		a.add(PermissivePort, subject, "%s", why)
	}
	if a.AdmitsAnybody(w) {
		a.add(NoPolicy, subject, "any client that no DENY policy names may connect, on any port")
	}
	a.node(pod, object, w, subject)
	a.datagrams(object, subject)
	return true
}

// node adds what depends on the parts that serve a pod.
func (a *auditor) node(pod health.Pod, object *corev1.Pod, w *mesh.Workload, subject string) {
	node, ports := a.nodes[pod.Node], podcapture.ProbePorts(object)
	switch {
	case node.Agent != nil && node.Agent.Istio:
		a.add(ProbePort, subject, "every port, under istio-cni, for the node's processes and its hostNetwork pods")
	case len(ports) > 0 && node.TellsKubelet:
		a.add(ProbePort, subject, "%v, for the kubelet and the node's other processes", ports)
	case len(ports) > 0:
		a.add(ProbePort, subject, "%v, for the kubelet, the node's other processes and its hostNetwork pods", ports)
	}
	switch namespace := "namespace " + pod.Namespace; {
	case w.EgressMode == workload.EgressMode_EGRESS_ALLOW:
		a.add(OpenEgress, namespace, "its pods may dial any address; the label %s limits that", translate.LabelEgress)
	case w.EgressMode == workload.EgressMode_EGRESS_AUDIT:
		a.add(OpenEgress, namespace, "egress is only audited")
	case node.Proxy != nil && node.Proxy.Istio:
		a.add(OpenEgress, subject, "the proxy of %s is ztunnel, which does not restrict it", pod.Node)
	}
}

func (a *auditor) datagrams(pod *corev1.Pod, subject string) {
	a.add(UDP, "namespace "+pod.Namespace, "its pods can send and receive it on any port, DNS included; only a NetworkPolicy limits that")
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, port := range c.Ports {
			if port.Protocol != "" && port.Protocol != corev1.ProtocolTCP {
				a.add(UDP, subject, "it declares %s port %d", port.Protocol, port.ContainerPort)
			}
		}
	}
	for _, svc := range a.ServicesOf(pod) {
		for _, port := range svc.Spec.Ports {
			if port.Protocol != "" && port.Protocol != corev1.ProtocolTCP {
				a.add(UDP, subject, "Service %s leads to it on %s port %d", svc.Name, port.Protocol, port.Port)
			}
		}
	}
}

func (a *auditor) flows(record *traffic.Record) {
	for _, gap := range record.Gaps {
		a.add(Unknown, "node "+gap.Node, "its flows: %s", gap.Why)
	}
	for _, loss := range record.Losses() {
		a.add(Unknown, "flows", "%s", loss)
	}
	for _, f := range record.Flows {
		from, why := f.From(), "the client was outside the mesh"
		switch {
		case f.MutualTLS || f.Verdict != flow.Allow:
			continue
		case f.Old:
			why = "it predates the enrolment"
		case f.Outside:
			why = "the server is outside the cluster, so any encryption is the application's"
		case !f.Inbound:
			why = "the server was outside the mesh"
		case f.Source.Pod == "":
			from, why = "addresses that are no pod's", `"ambientctl flows" lists them`
		}
		a.add(PlaintextFlow, fmt.Sprintf("%s to %s:%d", from, f.To(), f.Port), "%s", why)
	}
}
