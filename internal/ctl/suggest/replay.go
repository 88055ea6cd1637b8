package suggest

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// Replay is what proposed objects would do to flows that were allowed.
type Replay struct {
	// Replayed counts the flows that were judged.
	Replayed int `json:"replayed"`
	// Breaks have the verdict, policy and reason that they would get.
	Breaks []traffic.Seen `json:"breaks"`
	// Unjudged are the flows whose verdict turns on a workload of which no pod is left.
	Unjudged []traffic.Seen `json:"unjudged,omitempty"`
}

// Against replays flows as if objects had been applied. Of those it takes the policies, ServiceEntries and Namespaces' labels.
func Against(now *explain.World, proposed []metav1.Object, flows []traffic.Seen) (*Replay, error) {
	c, err := newCluster(now, applied(now.Objects, proposed))
	if err != nil {
		return nil, err
	}
	r := &Replay{Breaks: []traffic.Seen{}}
	for _, f := range flows {
		needs, server := c.needs(f), c.standIn(f.Destination)
		var refusal flow.Outcome
		switch {
		case f.Verdict == flow.Allow && f.Outside:
			if e := c.egress(f); !e.Allowed {
				refusal = flow.Outcome{Verdict: flow.Deny, Policy: e.Policy, Reason: e.String()}
			}
		case needs == nil, server != nil && !c.isCaptured(server):
			continue
		case server == nil:
			r.Unjudged = append(r.Unjudged, f)
			continue
		default:
			refusal = c.firstRefusal(server, needs)
		}
		if refusal.Verdict != "" && needs != nil && needs[0].gone {
			r.Unjudged = append(r.Unjudged, f)
			continue
		}
		r.Replayed++
		if refusal.Verdict != "" {
			f.Outcome, f.DryRun = refusal, flow.Outcome{}
			r.Breaks = append(r.Breaks, f)
		}
	}
	return r, nil
}

func (c *cluster) firstRefusal(server *mesh.Workload, needs []need) flow.Outcome {
	for _, n := range needs {
		v := c.Snapshot.Authorize(server, mesh.Connection{Source: n.Source.Address, Identity: n.identity, Destination: netip.AddrPortFrom(n.Destination.Address, n.Port)})
		if v.Allowed {
			continue
		}
		d := c.Describe(v.Decision, server)
		if n.lingering {
			d.Reason = "its open plaintext connections would be reset: " + d.Reason
		}
		return flow.Outcome{Verdict: flow.Deny, Policy: v.Policy, Reason: d.Reason}
	}
	return flow.Outcome{}
}

// applied returns the objects that there would be. It changes none of those that it is given.
func applied(existing, proposed []metav1.Object) []metav1.Object {
	type name struct {
		kind            reflect.Type
		namespace, name string
	}
	nameOf := func(o metav1.Object) name { return name{reflect.TypeOf(o), o.GetNamespace(), o.GetName()} }
	at, all := map[name]int{}, slices.Clone(existing)
	for i, o := range existing {
		at[nameOf(o)] = i
	}
	for _, o := range proposed {
		var old metav1.Object
		i, exists := at[nameOf(o)]
		if exists {
			old = all[i]
		}
		switch o = updated(old, o); {
		case o == nil:
		case exists:
			all[i] = o
		default:
			all = append(all, o)
		}
	}
	return all
}

// updated returns what the API server would hold, or nil for a kind that is not replayed. old may be nil.
func updated(old, written metav1.Object) (o metav1.Object) {
	switch written := written.(type) {
	case *crd.AuthorizationPolicy:
		o = new(*written)
	case *crd.PeerAuthentication:
		o = new(*written)
	case *crd.ServiceEntry:
		entry := *written
		if old != nil {
			entry.Status = old.(*crd.ServiceEntry).Status
		}
		o = &entry
	case *corev1.Namespace:
		labels := map[string]string{}
		if old != nil {
			maps.Copy(labels, old.GetLabels())
		}
		maps.Copy(labels, written.Labels)
		o = new(*written)
		o.SetLabels(labels)
	default:
		return nil
	}
	// Of two PeerAuthentications the older counts.
	o.SetCreationTimestamp(metav1.Now())
	if old != nil {
		o.SetCreationTimestamp(old.GetCreationTimestamp())
	}
	return o
}
