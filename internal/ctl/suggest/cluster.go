package suggest

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// cluster is a mesh in which finished pods run again, since a Job's next pod will be like its last.
type cluster struct {
	*explain.World
	now *explain.World
	// members are the pods and other servers of each workload, by name.
	members map[workloadName][]*mesh.Workload
}

type workloadName struct{ namespace, name string }

func (n workloadName) String() string { return n.namespace + "/" + n.name }
func nameOf(e flow.End) workloadName  { return workloadName{e.Namespace, e.Workload} }

// newCluster takes the mesh as it is, and the objects that it should have instead.
func newCluster(now *explain.World, objects []metav1.Object) (*cluster, error) {
	world, err := now.Reviving(objects)
	if err != nil {
		return nil, err
	}
	c := &cluster{World: world, now: now, members: map[workloadName][]*mesh.Workload{}}
	for w := range world.Snapshot.Workloads() {
		if w.HBONE || world.Pod(w.String()) != nil {
			name := workloadName{w.Namespace, w.WorkloadName}
			c.members[name] = append(c.members[name], w)
		}
	}
	for _, members := range c.members {
		slices.SortFunc(members, func(a, b *mesh.Workload) int { return cmp.Compare(a.UID(), b.UID()) })
	}
	return c, nil
}

// standIn returns an end's own record, or that of another pod of its workload, or nil.
func (c *cluster) standIn(e flow.End) *mesh.Workload {
	members := c.members[nameOf(e)]
	if i := slices.IndexFunc(members, func(w *mesh.Workload) bool { return w.Name() == e.Pod }); i >= 0 {
		return members[i]
	}
	return cmp.Or(members...)
}

// A need is a connection that a server's policies must go on allowing.
type need struct {
	traffic.Seen
	// identity is empty for plaintext.
	identity string
	// lingering says that it is plaintext only until the connections that are open now have closed.
	lingering bool
	// gone says that its client was a pod outside the mesh, of which no successor is in sight.
	gone bool
}

// needs lists what a flow asks of its server. A client that has joined the mesh since will next come in mutual TLS.
func (c *cluster) needs(f traffic.Seen) []need {
	var gone bool
	switch {
	case f.Verdict != flow.Allow || f.Outside || f.Destination.Pod == "":
		return nil
	case f.MutualTLS || !f.Inbound:
		return []need{{Seen: f, identity: f.Source.Identity}}
	case !c.tunnels(f):
		f.Source, gone = c.successor(f.Source)
		return []need{{Seen: f, gone: gone}}
	case f.Open > 0:
		return []need{{Seen: f, identity: f.Source.Identity}, {Seen: f, lingering: true}}
	}
	return []need{{Seen: f, identity: f.Source.Identity}}
}

// tunnels reports whether a flow's client would now make it in mutual TLS.
func (c *cluster) tunnels(f traffic.Seen) bool {
	if w := c.standIn(f.Source); w != nil {
		return w.HBONE && !c.ExcludesOutbound(w, netip.AddrPortFrom(f.Destination.Address, f.Port))
	}
	return f.Source.Pod != "" && c.Enrolls(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: f.Source.Namespace}})
}

// stillRuns reports whether a client's pod has the address that it was seen with.
func (c *cluster) stillRuns(e flow.End) bool {
	pod := c.now.Pod(e.Namespace + "/" + e.Pod)
	return pod != nil && c.now.Workload(pod) != nil && c.now.Workload(pod).HasAddress(e.Address)
}

// successor returns a running pod in place of a client that has ended. With none, the client is gone unless a controller has it.
func (c *cluster) successor(e flow.End) (next flow.End, gone bool) {
	if e.Pod == "" || c.stillRuns(e) {
		return e, false
	}
	gone = true
	for _, w := range c.members[nameOf(e)] {
		for address := range w.Addresses() {
			next = e
			if next.Pod, next.Address = w.Name(), address; address.Is6() == e.Address.Is6() && c.stillRuns(next) {
				return next, false
			}
		}
		pod := c.Pod(w.String())
		gone = gone && (pod == nil || metav1.GetControllerOf(pod) == nil)
	}
	return e, gone
}

// isCaptured is false for a server that no proxy protects, such as a waypoint.
func (c *cluster) isCaptured(w *mesh.Workload) bool {
	pod := c.Pod(w.String())
	return w.HBONE && (pod == nil || pod.Annotations[status.Annotation] != "")
}

// egress judges a flow that left the cluster. Its client need not exist any more.
func (c *cluster) egress(f traffic.Seen) mesh.Egress {
	client := c.Client(f.Source.Namespace, f.Source.Identity)
	o := mesh.Outbound{Source: client, SourceIP: f.Source.Address, Destination: netip.AddrPortFrom(f.Destination.Address, f.Port)}
	if host := hostOf(f); host != "" {
		o.Names = []mesh.Name{{Host: host, Trusted: true}}
	}
	return c.Snapshot.Egress(o)
}

// hostOf returns the name by which restricted egress would know an outside address, or "".
func hostOf(f traffic.Seen) string {
	if mesh.IsVirtual(f.Destination.Address) {
		return cmp.Or(f.Name, f.Service)
	}
	if f.Unverified {
		return ""
	}
	return f.Name
}
