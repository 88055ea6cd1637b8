package suggest

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	istio "istio.io/api/security/v1beta1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

const (
	// Label marks the objects that a suggestion has made, and that the next one replaces.
	Label  = "ambientd.io/suggested"
	prefix = "suggested-"

	authorizationPolicy, peerAuthentication, serviceEntry = "AuthorizationPolicy", "PeerAuthentication", "ServiceEntry"
)

// Options say what to suggest.
type Options struct {
	Namespace string
	// Egress is the value for the namespace's label. If it is empty, nothing is written about egress.
	Egress string
	Now    time.Time
}

type suggestion struct {
	*cluster
	namespace string
	flows     []traffic.Seen

	notes []string
	body  string
	// names are those given out, as KIND/NAME.
	names sets.Set[string]
}

// Write returns the YAML that allows a namespace's recorded flows and no others.
func Write(now *explain.World, record *traffic.Record, o Options) (string, error) {
	namespace := now.Namespace(o.Namespace)
	switch {
	case namespace == nil:
		return "", fmt.Errorf("there is no namespace %s", o.Namespace)
	case o.Namespace == now.RootNamespace():
		return "", fmt.Errorf("the policies of namespace %s apply to the whole mesh", o.Namespace)
	}
	// With its egress limited, the mesh knows the nodes' addresses as the cluster's own.
	limited := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: o.Namespace, Labels: map[string]string{translate.LabelEgress: "restrict"}}}
	users := slices.DeleteFunc(slices.Clone(now.Objects), func(object metav1.Object) bool { return isSuggested(object, o.Namespace) })
	c, err := newCluster(now, applied(users, []metav1.Object{limited}))
	if err != nil {
		return "", err
	}
	if err := checkCoverage(c.World, record, o.Namespace); err != nil {
		return "", err
	}
	s := &suggestion{cluster: c, namespace: o.Namespace, flows: record.Flows, names: sets.New[string]()}
	s.noteCoverage(record, o.Now)
	if o.Egress != "" {
		s.writeEgress(o.Egress == "audit")
	}
	s.writeServers()
	if o.Egress != "" {
		s.writeNamespace(namespace, o.Egress)
	}
	s.noteExisting(o.Egress != "")
	return comment("", s.notes...) + s.body, nil
}

func isSuggested(o metav1.Object, namespace string) bool {
	return o.GetNamespace() == namespace && o.GetLabels()[Label] == "true"
}

// checkCoverage refuses to write policy that would shut out the clients of a node that has not been heard.
func checkCoverage(world *explain.World, record *traffic.Record, namespace string) error {
	for w := range world.Snapshot.Workloads() {
		if i := slices.IndexFunc(record.Gaps, func(g traffic.Gap) bool { return g.Node == w.Node }); i >= 0 && w.Namespace == namespace && w.HBONE {
			return fmt.Errorf("the flows of pod %s are not known: %s", w, record.Gaps[i].Why)
		}
	}
	if len(record.Coverage) == 0 {
		return fmt.Errorf(`no proxy has served a pod of namespace %s; run "ambientctl enroll %[1]s", and let it work for a while`, namespace)
	}
	return nil
}

func (s *suggestion) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(s.notes, note) {
		s.notes = append(s.notes, note)
	}
}

func (s *suggestion) noteCoverage(record *traffic.Record, now time.Time) {
	bySince := func(a, b traffic.Coverage) int { return a.Since.Compare(b.Since) }
	first, last := slices.MinFunc(record.Coverage, bySince), slices.MaxFunc(record.Coverage, bySince)
	s.notef("Namespace %s was observed for %s, since %s. Whatever happens more rarely will be refused.",
		s.namespace, duration.HumanDuration(now.Sub(first.Since)), first.Since.UTC().Format(time.RFC3339))
	if last.Since.Sub(first.Since) > time.Minute {
		s.notef("Node %s has observed it for only %s.", last.Node, duration.HumanDuration(now.Sub(last.Since)))
	}
	for _, gap := range record.Gaps {
		s.notef("The flows of pods that have ended on node %s are not known: %s.", gap.Node, gap.Why)
	}
	for _, loss := range record.Losses() {
		s.notef("%s.", loss)
	}
}

// noteExisting names the objects that would go on allowing more than was seen.
func (s *suggestion) noteExisting(egress bool) {
	var stale, wider []string
	for _, report := range s.now.Reports {
		o := report.Object
		policy, isPolicy := o.(*crd.AuthorizationPolicy)
		forEgress := report.Kind == serviceEntry || isPolicy && len(translate.Targets(policy)) > 0
		switch name := report.Kind + "/" + o.GetName(); {
		case o.GetNamespace() == s.namespace && s.names.Has(name):
		case isSuggested(o, s.namespace) && (egress || !forEgress):
			stale = append(stale, resource.TypeOf(o.(resource.Instance)).GVK.GroupKind().String()+"/"+o.GetName())
		case isPolicy && !forEgress && report.Accepted && policy.Spec.GetAction() == istio.AuthorizationPolicy_ALLOW && len(policy.Spec.GetRules()) > 0 &&
			(o.GetNamespace() == s.namespace || o.GetNamespace() == s.RootNamespace()):
			wider = append(wider, o.GetNamespace()+"/"+o.GetName())
		}
	}
	if wider != nil {
		s.notef("These AuthorizationPolicies stay, and may allow more: %s.", strings.Join(wider, ", "))
	}
	if stale != nil {
		s.notef("Then delete what an earlier suggestion left: kubectl delete -n %s %s", s.namespace, strings.Join(stale, " "))
	}
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// nameFor returns a name that is also a DNS label, and that neither the user nor this suggestion has used.
func (s *suggestion) nameFor(kind, subject string) string {
	base := strings.TrimRight(fmt.Sprintf("%.56s", prefix+notInNames.ReplaceAllString(strings.ToLower(subject), "-")), "-")
	taken := func(name string) bool {
		return s.names.Has(kind+"/"+name) || slices.ContainsFunc(s.Reports, func(r translate.Report) bool {
			return r.Kind == kind && r.Object.GetNamespace() == s.namespace && r.Object.GetName() == name
		})
	}
	name := base
	for n := 2; taken(name); n++ {
		name = fmt.Sprint(base, "-", n)
	}
	return name
}

func (s *suggestion) write(kind, name, spec string, why ...string) {
	s.writeAnnotated(kind, name, nil, spec, why...)
}

func (s *suggestion) writeAnnotated(kind, name string, annotations map[string]string, spec string, why ...string) {
	s.names.Insert(kind + "/" + name)
	group := "security"
	if kind == serviceEntry {
		group = "networking"
	}
	if spec == "" {
		spec = " {}\n"
	} else {
		spec = "\n" + spec
	}
	s.body += "---\n" + comment("", why...) + fmt.Sprintf("apiVersion: %s.istio.io/v1\nkind: %s\nmetadata:\n  name: %s\n  namespace: %s\n  labels: {%s: \"true\"}\n%sspec:%s",
		group, kind, scalar(name), scalar(s.namespace), Label, mapping("annotations", annotations), spec)
}
