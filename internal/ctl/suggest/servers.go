package suggest

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh"
)

// maxAddresses is the most that an exception lists. With more, its clients are a crowd that cannot be listed.
const maxAddresses = 16

// server is one workload, or several that get one policy.
type server struct {
	workloads []string
	selector  labels.Set
	needs     []need
}

func (s *suggestion) podsOf(workloads []string) (own, others []*corev1.Pod) {
	for name, members := range s.members {
		for _, w := range members {
			switch pod := s.Pod(w.String()); {
			case pod == nil || name.namespace != s.namespace || !s.isCaptured(w):
			case slices.Contains(workloads, name.name):
				own = append(own, pod)
			default:
				others = append(others, pod)
			}
		}
	}
	return own, others
}

// findServers groups the needs by their server. Workloads that no lasting label tells apart are one.
func (s *suggestion) findServers() (servers []*server) {
	needs := map[string][]need{}
	for _, f := range s.flows {
		for _, n := range s.needs(f) {
			if f.Destination.Namespace == s.namespace && n.gone {
				s.notef("%s, outside the mesh, was a client of %s:%d. No pod of it is left, so it gets no exception.", f.From(), f.To(), f.Port)
			} else if f.Destination.Namespace == s.namespace {
				needs[f.Destination.Workload] = append(needs[f.Destination.Workload], n)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(needs)) {
		members := s.members[workloadName{s.namespace, name}]
		if len(needs[name]) > 0 && len(members) == 0 {
			s.notef("No pod of %s is left to show its labels, so no rule admits its clients.", name)
		}
		if len(needs[name]) == 0 || !slices.ContainsFunc(members, s.isCaptured) {
			continue
		}
		own, others := s.podsOf([]string{name})
		selector := selectorOf([]string{name}, own, others)
		i := slices.IndexFunc(servers, func(other *server) bool { return labels.Equals(other.selector, selector) })
		if i < 0 {
			i, servers = len(servers), append(servers, &server{selector: selector})
		}
		servers[i].workloads, servers[i].needs = append(servers[i].workloads, name), append(servers[i].needs, needs[name]...)
	}
	return servers
}

// shareRules merges the servers that need the same rules, where one selector picks exactly them.
func (s *suggestion) shareRules(servers []*server) (merged []*server) {
	alike := map[string][]*server{}
	var order []string
	for _, one := range servers {
		text := s.rules(one)
		if alike[text] == nil {
			order = append(order, text)
		}
		alike[text] = append(alike[text], one)
	}
	for _, text := range order {
		all := &server{}
		for _, one := range alike[text] {
			all.workloads, all.needs = append(all.workloads, one.workloads...), append(all.needs, one.needs...)
		}
		own, others := s.podsOf(all.workloads)
		all.selector = selectorOf(all.workloads, own, others)
		if len(all.selector) > 0 && !slices.ContainsFunc(others, func(pod *corev1.Pod) bool { return selects(all.selector, pod) }) {
			merged = append(merged, all)
		} else {
			merged = append(merged, alike[text]...)
		}
	}
	return merged
}

// rules writes one rule for each set of ports that some accounts share, and then the exceptions.
func (s *suggestion) rules(to *server) string {
	ports, plaintext := map[string]sets.Set[uint16]{}, map[uint16][]need{}
	for _, n := range to.needs {
		identity := n.identity
		if identity == "" {
			plaintext[n.Port] = append(plaintext[n.Port], n)
			// A pod outside the mesh must not be shut out by joining it.
			identity = n.Source.Identity
		}
		if identity != "" {
			ports[identity] = sets.New(n.Port).Union(ports[identity])
		}
	}
	text := accountRules(ports)
	for _, port := range slices.Sorted(maps.Keys(plaintext)) {
		why, addresses := s.exception(port, plaintext[port])
		source := `notPrincipals: ["*"]`
		if addresses != nil {
			source += ", ipBlocks: " + list(addresses)
		}
		text += comment("    ", why...) + fmt.Sprintf("    - from: [{source: {%s}}]\n      to: [{operation: {ports: %s}}]\n", source, portList(sets.New(port)))
	}
	return text
}

func accountRules(ports map[string]sets.Set[uint16]) (text string) {
	principals := map[string][]string{}
	for _, identity := range slices.Sorted(maps.Keys(ports)) {
		key := portList(ports[identity])
		principals[key] = append(principals[key], strings.TrimPrefix(identity, "spiffe://"))
	}
	for _, key := range slices.Sorted(maps.Keys(principals)) {
		text += "    - from:\n        - source:\n            principals:\n"
		for _, principal := range principals[key] {
			text += "              - " + scalar(principal) + "\n"
		}
		text += fmt.Sprintf("      to: [{operation: {ports: %s}}]\n", key)
	}
	return text
}

// exception returns the addresses from which a port must take plaintext, or nil if they cannot be listed.
func (s *suggestion) exception(port uint16, needs []need) (why, addresses []string) {
	reasons, ips, anywhere := sets.New[string](), sets.New[netip.Addr](), false
	for _, n := range needs {
		switch client := n.From(); {
		case n.lingering:
			reasons.Insert(client + ` has a plaintext connection open. After "ambientctl enroll --reset-existing", suggest again to drop this.`)
			ips.Insert(n.Source.Address)
		case n.Source.Pod == "" && s.isExposed(n):
			reasons.Insert(fmt.Sprintf("Port %d is open to clients beyond the cluster, who can come by way of any node.", port))
			anywhere = true
		case n.Source.Pod == "":
			reasons.Insert("An address that is no pod's, such as a node's, is a client.")
			ips.Insert(n.Source.Address)
		case !s.stillRuns(n.Source):
			reasons.Insert(client + " is outside the mesh, and its pods come and go. Enrol it, and suggest again to drop this.")
			anywhere = true
		default:
			reasons.Insert(client + " is outside the mesh. Its next pod will have another address: enrol it, or take ipBlocks out.")
			for _, w := range s.members[nameOf(n.Source)] {
				if pod := s.now.Pod(w.String()); pod != nil && s.now.Workload(pod) != nil {
					ips.Insert(slices.Collect(w.Addresses())...)
				}
			}
		}
	}
	if !anywhere && len(ips) > maxAddresses {
		reasons.Insert(fmt.Sprintf("There are %d addresses, too many to list.", len(ips)))
	} else if !anywhere {
		for _, ip := range slices.SortedFunc(maps.Keys(ips), netip.Addr.Compare) {
			addresses = append(addresses, netip.PrefixFrom(ip, ip.BitLen()).String())
		}
	}
	return sets.List(reasons), addresses
}

// isExposed reports whether a node port, a load balancer, an external IP or a host port leads to a need's port.
func (s *suggestion) isExposed(n need) bool {
	w := s.standIn(n.Destination)
	return slices.ContainsFunc(w.HostPorts, func(o mesh.Outer) bool { return o.Port == n.Port }) ||
		slices.ContainsFunc(w.Services, func(m mesh.Membership) bool {
			svc := s.Snapshot.Service(m.Service)
			return svc != nil && slices.ContainsFunc(svc.Outer, func(o mesh.Outer) bool { return svc.TargetPort(w, o.Port) == n.Port })
		})
}

// plaintextPorts returns those of all the pods that a server's selector picks, since a pod heeds only one PeerAuthentication.
func (s *suggestion) plaintextPorts(of *server, servers []*server) sets.Set[uint16] {
	ports := sets.New[uint16]()
	for _, other := range servers {
		own, _ := s.podsOf(other.workloads)
		if other != of && !slices.ContainsFunc(own, func(pod *corev1.Pod) bool { return selects(of.selector, pod) }) {
			continue
		}
		for _, n := range other.needs {
			if n.identity == "" {
				ports.Insert(n.Port)
			}
		}
	}
	return ports
}

// writeServers puts what admits clients before what refuses the rest, since kubectl applies objects in their order.
func (s *suggestion) writeServers() {
	servers, mode := s.shareRules(s.findServers()), "STRICT"
	for _, one := range servers {
		if !slices.ContainsFunc(one.needs, func(n need) bool { return n.identity == "" }) {
			continue
		}
		if len(one.selector) == 0 {
			s.notef("The namespace stays PERMISSIVE: %s takes plaintext, and has no label by which to except it.", strings.Join(one.workloads, ", "))
			mode = "PERMISSIVE"
			continue
		}
		spec := matchLabels(one.selector) + "  mtls: {mode: STRICT}\n  portLevelMtls:\n"
		for _, port := range sets.List(s.plaintextPorts(one, servers)) {
			spec += fmt.Sprintf("    \"%d\": {mode: PERMISSIVE}\n", port)
		}
		s.write(peerAuthentication, s.nameFor(peerAuthentication, one.workloads[0]), spec, "These ports have clients without mutual TLS. The AuthorizationPolicy says which.")
	}
	// A policy that also selects other workloads would shut their clients out until their own policy has come.
	slices.SortStableFunc(servers, func(a, b *server) int { return len(s.alsoSelected(a)) - len(s.alsoSelected(b)) })
	for _, one := range servers {
		why := []string{"The clients of " + strings.Join(one.workloads, ", ") + "."}
		if also := s.alsoSelected(one); len(also) > 0 {
			why = append(why, "It also selects the pods "+strings.Join(also[:min(len(also), 5)], ", ")+". A label of its own would narrow it.")
		}
		s.write(authorizationPolicy, s.nameFor(authorizationPolicy, one.workloads[0]), matchLabels(one.selector)+"  rules:\n"+s.rules(one), why...)
	}
	s.write(authorizationPolicy, s.nameFor(authorizationPolicy, "nothing-else"), "", "Whatever no other policy allows is refused.")
	s.write(peerAuthentication, s.namespaceWide(), "  mtls: {mode: "+mode+"}\n", "The mode of all other ports.")
}

func (s *suggestion) alsoSelected(one *server) (names []string) {
	_, others := s.podsOf(one.workloads)
	for _, pod := range others {
		if selects(one.selector, pod) {
			names = append(names, pod.Name)
		}
	}
	slices.Sort(names)
	return names
}

// namespaceWide names the PeerAuthentication that is in force for the namespace, since a newer one would have no effect.
func (s *suggestion) namespaceWide() string {
	for _, report := range s.now.Reports {
		if auth, ok := report.Object.(*crd.PeerAuthentication); ok && report.Accepted && auth.Namespace == s.namespace && len(auth.Spec.GetSelector().GetMatchLabels()) == 0 {
			return auth.Name
		}
	}
	return s.nameFor(peerAuthentication, "namespace")
}
