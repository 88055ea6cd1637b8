package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
)

// name is a parsed SOURCE or DESTINATION.
type name struct {
	text string
	// kind is "pod", "service", or empty for either.
	kind            string
	namespace, name string
	address         netip.Addr
	port            uint16
}

func parseName(text, namespace string) (name, error) {
	n := name{text: text, namespace: namespace}
	if address, err := netip.ParseAddr(text); err == nil {
		n.address = address.Unmap().WithZone("")
		return n, nil
	}
	if i := strings.LastIndexByte(text, ':'); i >= 0 {
		port, err := strconv.ParseUint(text[i+1:], 10, 16)
		if err != nil || port == 0 {
			return n, fmt.Errorf("%q: the port must be a number from 1 to 65535", text)
		}
		n.port, n.text = uint16(port), text[:i]
	}
	if address, err := netip.ParseAddr(strings.Trim(n.text, "[]")); err == nil {
		n.address = address.Unmap().WithZone("")
		return n, nil
	}
	parts := strings.Split(n.text, "/")
	if len(parts) == 3 {
		n.kind = kindOf(parts[0])
	}
	if len(parts) > 2 && n.kind == "" || slices.Contains(parts, "") {
		return n, fmt.Errorf("%q is not [NAMESPACE/]NAME, pod/NAMESPACE/NAME, svc/NAMESPACE/NAME, a hostname or an address", text)
	}
	n.name = parts[len(parts)-1]
	if len(parts) > 1 {
		n.namespace = parts[len(parts)-2]
	}
	return n, nil
}

// kindOf reads kubectl's spellings. A controller stands for one of its pods.
func kindOf(word string) string {
	switch word {
	case "pod", "po", "deployment", "deploy", "statefulset", "sts", "daemonset", "ds", "job", "cronjob":
		return "pod"
	case "service", "svc":
		return "service"
	}
	return ""
}

// parseName also takes KIND/NAME, unless a namespace has that kind's name.
func (w *World) parseName(text, namespace string) (name, error) {
	if first, rest, _ := strings.Cut(text, "/"); strings.Count(text, "/") == 1 && kindOf(first) != "" && w.namespaces[first] == nil {
		text = first + "/" + namespace + "/" + rest
	}
	return parseName(text, namespace)
}

func (w *World) findService(n name) *mesh.Service {
	suffix := ".svc." + w.options.ClusterDomain
	for _, hostname := range []string{n.name + "." + n.namespace + suffix, n.name + suffix, n.name + "." + w.options.ClusterDomain, n.name} {
		// DNS follows an ExternalName, and gives up on a loop.
		for hops := 0; w.aliases[hostname] != "" && hops < 8; hops++ {
			hostname = w.aliases[hostname]
		}
		if svc := w.Snapshot.Answering(hostname, n.namespace, ""); svc != nil && n.kind != "pod" {
			return svc
		}
	}
	return nil
}

// findWorkload takes the name of a pod or entry, or else of its Deployment or other owner.
func (w *World) findWorkload(n name) *mesh.Workload {
	var exact, owned []*mesh.Workload
	for candidate := range w.Snapshot.Workloads() {
		switch {
		case candidate.Namespace != n.namespace || n.kind == "service":
		case candidate.Name() == n.name:
			exact = append(exact, candidate)
		case candidate.WorkloadName == n.name:
			owned = append(owned, candidate)
		}
	}
	return cmp.Or(first(exact), first(owned))
}

// findMember takes the name that DNS has for one pod of a headless service: POD.SERVICE and so on.
func (w *World) findMember(n name) *mesh.Workload {
	pod, service, ok := strings.Cut(n.name, ".")
	if svc := w.findService(name{namespace: n.namespace, name: service}); ok && svc != nil && !svc.Entry {
		return first(slices.DeleteFunc(slices.Clone(w.Snapshot.Endpoints(svc)), func(member *mesh.Workload) bool { return member.Name() != pod }))
	}
	return nil
}

func first(workloads []*mesh.Workload) *mesh.Workload {
	if len(workloads) == 0 {
		return nil
	}
	return slices.MinFunc(workloads, func(a, b *mesh.Workload) int { return strings.Compare(a.UID(), b.UID()) })
}

func (w *World) notFound(n name) error {
	if w.pods[n.namespace+"/"+n.name] != nil && n.kind != "service" {
		return fmt.Errorf("pod %s/%s has no address in the mesh: it has not started, has finished, or is in a namespace that is not discovered", n.namespace, n.name)
	}
	var others []string
	for candidate := range w.Snapshot.Workloads() {
		if candidate.Namespace == n.namespace {
			others = append(others, candidate.WorkloadName)
		}
	}
	slices.Sort(others)
	hint := "the namespace has no workloads"
	others = slices.Compact(others)
	if len(others) > 0 {
		hint = "its workloads include " + strings.Join(others[:min(len(others), 10)], ", ")
	}
	return fmt.Errorf("there is no %s %s/%s; %s", cmp.Or(n.kind, "pod or service"), n.namespace, n.name, hint)
}

// addressOf prefers the family of like, and else IPv4.
func addressOf(addresses []netip.Addr, like netip.Addr) netip.Addr {
	if i := slices.IndexFunc(addresses, func(a netip.Addr) bool { return a.Is6() == like.Is6() }); i >= 0 {
		return addresses[i]
	}
	return cmp.Or(addresses...)
}

// source returns nil for a client that the mesh does not know.
func (w *World) source(n name) (*mesh.Workload, error) {
	if n.port != 0 {
		return nil, fmt.Errorf("the source %s takes no port", n.text)
	}
	if n.address.IsValid() {
		return w.Snapshot.WorkloadAt(w.network(), n.address), nil
	}
	found := w.findWorkload(n)
	if svc := w.findService(n); found == nil && svc != nil {
		found = first(w.Snapshot.Endpoints(svc))
		if found == nil {
			return nil, fmt.Errorf("service %s has no endpoint to be the source", svc.Hostname)
		}
	}
	if found == nil {
		return nil, w.notFound(n)
	}
	return found, nil
}

func (w *World) network() string {
	return w.namespace(w.options.SystemNamespace).Labels["topology.istio.io/network"]
}

// destination returns the address that a client would dial for a name.
func (e *explainer) destination(n name, like netip.Addr) (netip.AddrPort, error) {
	var svc *mesh.Service
	var target *mesh.Workload
	if n.address.IsValid() {
		svc, target = e.Snapshot.Lookup(e.network(), n.address, n.namespace)
	} else {
		svc, target = e.findService(n), cmp.Or(e.findWorkload(n), e.findMember(n))
	}
	if byName := !n.address.IsValid(); byName && svc == nil && target == nil {
		if e.host = e.outsideHost(n); e.host == "" {
			return netip.AddrPort{}, e.notFound(n)
		}
		e.note("%s is taken for a host outside the cluster, and %s stands for its address", e.host, outsideAddress())
		n.address = outsideAddress()
	} else if byName && svc != nil && target != nil && n.port != 0 {
		_, udp := e.protocolsOf(svc, nil, n.port)
		if _, ok := svc.Ports.Target(n.port); !ok && !udp {
			e.note("service %s has no port %d, so this is about the pod %s", svc.Hostname, n.port, target)
			svc = nil
		}
	}
	if n.port == 0 {
		var ports []uint16
		if svc != nil {
			for _, p := range svc.Ports {
				ports = append(ports, p.Service)
			}
		} else if pod := e.podOf(target); pod != nil {
			for _, container := range pod.Spec.Containers {
				for _, p := range container.Ports {
					if p.Protocol == "" || p.Protocol == "TCP" {
						ports = append(ports, uint16(p.ContainerPort))
					}
				}
			}
		}
		if len(ports) != 1 {
			return netip.AddrPort{}, fmt.Errorf("give a port, as in %s:80; it declares %v", n.text, ports)
		}
		n.port = ports[0]
	}
	if !n.address.IsValid() && svc != nil {
		var addresses []netip.Addr
		for _, vip := range svc.SeenBy(n.namespace, slices.Concat(svc.VIPs, svc.CIDRs)) {
			addresses = append(addresses, vip.Prefix.Addr())
		}
		target = nil
		if len(addresses) > 0 {
			n.address = addressOf(addresses, like)
		} else {
			target, e.headlessService = e.headless(svc, like), svc
		}
	}
	if !n.address.IsValid() && target != nil {
		n.address = addressOf(slices.Collect(target.Addresses()), like)
	}
	if !n.address.IsValid() && svc != nil && svc.Entry {
		e.note("%s stands for the address that DNS gives for %s", outsideAddress(), svc.Hostname)
		e.Service, e.host, n.address = svc.Hostname, svc.Hostname, outsideAddress()
	}
	if !n.address.IsValid() {
		return netip.AddrPort{}, fmt.Errorf("%s has no address in the mesh; give the one that DNS returns", n.text)
	}
	return netip.AddrPortFrom(n.address, n.port), nil
}

// headless returns the first of the endpoints that DNS gives for a service with no address, and keeps the others.
func (e *explainer) headless(svc *mesh.Service, like netip.Addr) *mesh.Workload {
	all := e.Snapshot.Endpoints(svc)
	ready := slices.DeleteFunc(slices.Clone(all), func(w *mesh.Workload) bool { return !svc.Serves(w) })
	slices.SortFunc(ready, func(a, b *mesh.Workload) int { return strings.Compare(a.UID(), b.UID()) })
	// A probe goes to the first, and one that stays in the pod shows nothing.
	target := cmp.Or(first(slices.DeleteFunc(slices.Clone(ready), func(w *mesh.Workload) bool { return w == e.client })), first(ready), first(all))
	for _, endpoint := range ready {
		if address := addressOf(slices.Collect(endpoint.Addresses()), like); endpoint != target && address.IsValid() {
			e.others = append(e.others, address)
		}
	}
	if len(e.others) > 0 {
		e.note("service %s is headless, so clients dial any of its endpoints; the address shown is that of %s", svc.Hostname, target)
	} else if target != nil {
		e.note("service %s is headless, so clients dial its endpoints; this is about %s", svc.Hostname, target)
	}
	return target
}
