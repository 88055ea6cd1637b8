package suggest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// The most items that Istio's definitions let these lists have.
const maxTargets, maxEntryAddresses = 16, 256

// outsider is a host, or addresses that nobody looked up and that have the same clients.
type outsider struct {
	host      string
	addresses []string
	// ports are those of each client's identity.
	ports map[string]sets.Set[uint16]
}

// findOutsiders leaves out what is the cluster's own, and what an entry of the user's declares.
func (s *suggestion) findOutsiders() (all []*outsider) {
	flows := slices.DeleteFunc(slices.Clone(s.flows), func(f traffic.Seen) bool {
		if f.Verdict != flow.Allow || !f.Outside || f.Source.Namespace != s.namespace || f.Source.Identity == "" {
			return true
		}
		e := s.egress(f)
		return !e.Outside || e.Entry != nil
	})
	byName := map[string]*outsider{}
	for _, f := range flows {
		host := hostOf(f)
		if len(validation.IsDNS1123Subdomain(host)) > 0 {
			host = ""
		}
		key := cmp.Or(host, f.Destination.Address.String())
		if byName[key] == nil {
			byName[key] = &outsider{host: host, ports: map[string]sets.Set[uint16]{}}
		}
		byName[key].ports[f.Source.Identity] = sets.New(f.Port).Union(byName[key].ports[f.Source.Identity])
	}
	byRules := map[string]*outsider{}
	for _, key := range slices.Sorted(maps.Keys(byName)) {
		o := byName[key]
		if o.host != "" {
			all = append(all, o)
			continue
		}
		rules := accountRules(o.ports)
		if byRules[rules] == nil || len(byRules[rules].addresses) == maxEntryAddresses {
			byRules[rules], all = o, append(all, o)
		}
		byRules[rules].addresses = append(byRules[rules].addresses, key)
	}
	return all
}

// writeEgress writes dry-run policies where egress is only to be audited.
func (s *suggestion) writeEgress(dryRun bool) {
	entries := map[string][]string{} // by their rules
	var order []string
	annotations := map[string]string{}
	if dryRun {
		annotations["istio.io/dry-run"] = "true"
	}
	for _, o := range s.findOutsiders() {
		name, rules := s.writeEntry(o), accountRules(o.ports)
		if entries[rules] == nil {
			order = append(order, rules)
		}
		entries[rules] = append(entries[rules], name)
	}
	for _, rules := range order {
		for names := range slices.Chunk(entries[rules], maxTargets) {
			spec := "  targetRefs:\n"
			for _, name := range names {
				spec += "    - {group: networking.istio.io, kind: ServiceEntry, name: " + scalar(name) + "}\n"
			}
			name := s.nameFor(authorizationPolicy, "to-"+strings.TrimPrefix(names[0], prefix))
			s.writeAnnotated(authorizationPolicy, name, annotations, spec+"  rules:\n"+rules, "Who may use these entries.")
		}
	}
}

func (s *suggestion) writeEntry(o *outsider) (name string) {
	name = s.nameFor(serviceEntry, cmp.Or(o.host, cmp.Or(o.addresses...)))
	why, spec := "A host outside the cluster.", "  hosts: "+list([]string{o.host})+"\n  resolution: DNS\n"
	if o.host == "" {
		why = "These were dialled with no lookup that the proxy saw go to the cluster's DNS. If they have a name, declare that instead."
		spec = "  hosts: " + list([]string{name + ".invalid"}) + "\n  addresses: " + list(o.addresses) + "\n  resolution: NONE\n"
	}
	ports := sets.New[uint16]()
	for _, some := range o.ports {
		ports = ports.Union(some)
	}
	spec += "  exportTo: [\".\"]\n  ports:\n"
	for _, port := range sets.List(ports) {
		spec += fmt.Sprintf("    - {name: tcp-%d, number: %[1]d, protocol: TCP}\n", port)
	}
	s.write(serviceEntry, name, spec, why)
	return name
}

// writeNamespace repeats what the Namespace has, since kubectl would remove whatever an earlier apply had set.
func (s *suggestion) writeNamespace(namespace *corev1.Namespace, egress string) {
	labels, annotations := maps.Clone(namespace.Labels), maps.Clone(namespace.Annotations)
	delete(labels, corev1.LabelMetadataName)
	delete(annotations, corev1.LastAppliedConfigAnnotation)
	if labels == nil {
		labels = map[string]string{}
	}
	labels[translate.LabelEgress] = egress
	s.body += "---\n" + comment("", "Only the label "+translate.LabelEgress+" changes.") +
		"apiVersion: v1\nkind: Namespace\nmetadata:\n  name: " + scalar(namespace.Name) + "\n" + mapping("labels", labels) + mapping("annotations", annotations)
}
