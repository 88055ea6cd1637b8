// Package distribution tells whether an object has reached the proxies, or has left them.
package distribution

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// Kind is a kind of object that reaches the proxies.
type Kind struct {
	// Names lists its objects.
	Names func(context.Context, *kube.Client) []string

	name    string
	aliases []string
	// record is the kind of dump.Record that it becomes, if it has one of its own name.
	record string
	get    func(ctx context.Context, c *kube.Client, namespace, name string) error
}

func kindOf[T resource.Object](kind resource.Kind[T], record string, aliases ...string) Kind {
	return Kind{live.Names(kind), kind.String(), append(aliases, strings.ToLower(kind.String())), record, func(ctx context.Context, c *kube.Client, namespace, name string) error {
		_, err := kube.Get(ctx, c, kind, namespace, name)
		return err
	}}
}

// Kinds lists every Kind.
func Kinds() []Kind {
	return []Kind{
		kindOf(resource.AuthorizationPolicies, "policy", "authorizationpolicies", "ap"),
		kindOf(resource.PeerAuthentications, "", "peerauthentications", "pa"),
		kindOf(resource.Services, "service", "services", "svc"),
		kindOf(resource.ServiceEntries, "service", "serviceentries", "se"),
		kindOf(resource.Pods, "workload", "pods", "po"),
		kindOf(resource.WorkloadEntries, "workload", "workloadentries", "we"),
	}
}

func (k Kind) String() string { return k.name }

// IsCalled knows each of kubectl's spellings.
func (k Kind) IsCalled(text string) bool {
	name, _, _ := strings.Cut(strings.ToLower(text), ".")
	return slices.Contains(k.aliases, name)
}

// Wait follows one object. As JSON it is the output of wait.
type Wait struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Current of all Proxies were as is waited for, at the last look.
	Current int `json:"current"`
	Proxies int `json:"proxies"`
	// Note is control's objection to the object, which is Refused if it has no effect at all.
	Note    string `json:"note,omitempty"`
	Refused bool   `json:"-"`

	// Deletion waits for the object to go. Threshold is the share of proxies that is enough.
	Deletion  bool    `json:"-"`
	Threshold float64 `json:"-"`

	kind   Kind
	looked bool
}

func (w *Wait) String() string { return w.Kind + " " + w.Namespace + "/" + w.Name }

// Parse sets the object from KIND/NAMESPACE/NAME, or from KIND/NAME and a namespace.
func (w *Wait) Parse(text, namespace string) error {
	parts := strings.Split(text, "/")
	if len(parts) == 2 {
		parts = []string{parts[0], namespace, parts[1]}
	}
	if len(parts) != 3 || slices.Contains(parts, "") {
		return fmt.Errorf("%q is not KIND [NAMESPACE/]NAME", text)
	}
	for _, kind := range Kinds() {
		if kind.IsCalled(parts[0]) {
			w.kind, w.Kind, w.Namespace, w.Name = kind, kind.name, parts[1], parts[2]
			return nil
		}
	}
	return fmt.Errorf("%q is not AuthorizationPolicy, PeerAuthentication, Service, ServiceEntry, Pod or WorkloadEntry", parts[0])
}

// WaitingFor names what keeps the wait from ending, or returns "".
// If the object cannot be read at the first call, the error is live.Hopeless.
func (w *Wait) WaitingFor(ctx context.Context, m *live.Mesh) (string, error) {
	first := !w.looked
	w.looked = true
	err := w.kind.get(ctx, m.Cluster, w.Namespace, w.Name)
	switch {
	case w.Deletion && err == nil:
		return w.String() + " to be deleted", nil
	case w.Deletion && apierrors.IsNotFound(err):
	case err != nil && first && ctx.Err() == nil:
		return "", live.Hopeless{Err: err}
	case err != nil:
		return "", err
	}
	v, err := explain.Observe(ctx, m)
	if err != nil {
		return "", err
	}
	if v.Guessed != nil && live.CountReady(v.Parts.Controls) > 0 {
		return "", v.Guessed
	}
	return w.compare(ctx, v)
}

// compare sets each proxy against what the objects translate to now.
func (w *Wait) compare(ctx context.Context, v *explain.View) (string, error) {
	w.Note, w.Refused = "", false
	for _, r := range v.Reports {
		if r.Kind == w.Kind && r.Object.GetNamespace() == w.Namespace && r.Object.GetName() == w.Name && !r.LeftToWaypoints() {
			w.Note, w.Refused = r.Problem, !r.Accepted
		}
	}
	want := w.traces(dump.Of(v.Snapshot), v.RootNamespace())
	if !w.Refused && len(want) == 0 && w.kind.record != "" && !w.Deletion {
		return w.String() + " to mean something to a proxy: it has no address yet, or is meant for a waypoint or another revision", nil
	}
	proxies := live.Serving(v.Parts.Proxies)
	var behind []string
	for _, answer := range live.Ask(ctx, proxies, func(ctx context.Context, in live.Instance) ([]string, error) {
		held, err := v.Mesh.ConfigDump(ctx, in)
		return dump.Differences(want, w.traces(held, v.RootNamespace()), func(dump.Record) bool { return true }), err
	}) {
		if apierrors.IsForbidden(answer.Err) {
			return "", answer.Err
		} else if answer.Err != nil {
			behind = append(behind, answer.Err.Error())
		} else if answer.Value != nil {
			behind = append(behind, fmt.Sprintf("%s %s", answer.Instance, answer.Value[0]))
		}
	}
	w.Current, w.Proxies = len(proxies)-len(behind), len(proxies)
	switch {
	case w.Proxies == 0:
		return "a proxy to run", nil
	case float64(w.Current)/float64(w.Proxies) >= w.Threshold:
		return "", nil
	}
	return fmt.Sprintf("%d of %d proxies: %s", len(behind), w.Proxies, explain.FirstOf(behind)), nil
}

// traces returns all that the object leaves in a dump. A policy with a selector
// is in force only once the workloads that it selects name it.
func (w *Wait) traces(held dump.Dump, rootNamespace string) map[dump.Record]string {
	ours := func(policy string) bool {
		if w.kind.record == "" {
			return strings.Contains(policy, "converted_")
		}
		return w.kind.record == "policy" && policy == w.Namespace+"/"+w.Name
	}
	near := func(namespace string) bool { return namespace == w.Namespace || w.Namespace == rootNamespace }
	traces := map[dump.Record]string{}
	for r, content := range held.Records() {
		if r == (dump.Record{Kind: w.kind.record, Namespace: w.Namespace, Name: w.Name}) || r.Kind == "policy" && ours(r.Namespace+"/"+r.Name) && near(r.Namespace) {
			traces[r] = content
		}
	}
	for _, workload := range held.Workloads {
		for _, policy := range workload.Policies {
			if ours(policy) && near(workload.Namespace) {
				traces[dump.Record{Kind: "the policy on", Namespace: workload.Namespace, Name: workload.Name}] = policy
			}
		}
	}
	return traces
}
