package translate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/wrapperspb"
	networking "istio.io/api/networking/v1alpha3"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func validPort(port uint32) bool { return port > 0 && port <= 65535 }

func isHostname(name string) bool {
	return len(validation.IsDNS1123Subdomain(strings.TrimSuffix(strings.ToLower(name), "."))) == 0
}

// parsePrefix reads an address, or a range in CIDR form.
func parsePrefix(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), nil
	}
	return netip.ParsePrefix(text)
}

// checkServiceEntry tells why an entry cannot be used at all.
func checkServiceEntry(entry *crd.ServiceEntry) error {
	if entry.SpecError != nil {
		return unreadError(entry.Unread, entry.SpecError)
	}
	if len(entry.Spec.GetHosts()) == 0 {
		return errors.New("it has no hosts")
	}
	for _, host := range entry.Spec.GetHosts() {
		if !isHostname(strings.TrimLeft(host, "*.-")) {
			return fmt.Errorf("host %q is not a DNS name", host)
		}
	}
	if err := checkExportTo(entry.Spec.GetExportTo()); err != nil {
		return err
	}
	for _, address := range entry.Spec.GetAddresses() {
		if _, err := parsePrefix(address); err != nil {
			return fmt.Errorf("address %q is not an IP address or a CIDR range", address)
		}
	}
	for _, port := range entry.Spec.GetPorts() {
		if !validPort(port.GetNumber()) || !validPort(cmp.Or(port.GetTargetPort(), port.GetNumber())) {
			return fmt.Errorf("port %q needs numbers from 1 to 65535", port.GetName())
		}
	}
	for _, endpoint := range entry.Spec.GetEndpoints() {
		if err := checkEndpoint(endpoint); err != nil {
			return fmt.Errorf("an endpoint is invalid: %w", err)
		}
	}
	return nil
}

func checkWorkloadEntry(entry *crd.WorkloadEntry) error {
	if entry.SpecError != nil {
		return unreadError(entry.Unread, entry.SpecError)
	}
	return checkEndpoint(entry.Spec)
}

func checkEndpoint(endpoint *networking.WorkloadEntry) error {
	address := endpoint.GetAddress()
	if address == "" && endpoint.GetNetwork() == "" {
		return errors.New("it has neither an address nor a network")
	}
	if _, err := netip.ParseAddr(address); err != nil && address != "" && !isHostname(address) {
		return fmt.Errorf("address %q is not an IP address or a DNS name", address)
	}
	for _, name := range slices.Sorted(maps.Keys(endpoint.GetPorts())) {
		if !validPort(endpoint.GetPorts()[name]) {
			return fmt.Errorf("port %q needs a number from 1 to 65535", name)
		}
	}
	return nil
}

func (t *Translator) fromServiceEntry(entry *crd.ServiceEntry, hostname string) *service {
	audience, seen := t.audienceOf(entry)
	if !seen || checkServiceEntry(entry) != nil {
		return nil
	}
	spec := entry.Spec
	m := &workload.Service{Name: entry.Name, Namespace: entry.Namespace, Hostname: hostname, SubjectAltNames: spec.GetSubjectAltNames()}
	s := &service{object: entry, message: m, selector: spec.GetWorkloadSelector().GetLabels(), audience: audience}
	s.waypoint, _ = t.bindService(m, entry)
	addresses := spec.GetAddresses()
	if wantsAllocation(entry, hostname) {
		addresses = nil
		for _, allocated := range entry.Status.Addresses {
			if allocated.Host == hostname {
				addresses = append(addresses, allocated.Value)
			}
		}
		addresses = append(addresses, datagramAddresses(entry)...)
	}
	for _, text := range addresses {
		if prefix, err := parsePrefix(text); err == nil {
			address := &workload.NetworkAddress{Network: t.network, Address: prefix.Addr().AsSlice()}
			if !prefix.IsSingleIP() {
				address.Length = new(uint32(prefix.Bits()))
			}
			m.Addresses = append(m.Addresses, address)
		}
	}
	for _, p := range spec.GetPorts() {
		if isUDP(p) {
			continue
		}
		port := servicePort{name: p.GetName(), number: p.GetNumber(), target: cmp.Or(p.GetTargetPort(), p.GetNumber())}
		protocol, _ := namedProtocol(p.GetProtocol())
		s.ports = append(s.ports, port)
		m.Ports = append(m.Ports, &workload.Port{ServicePort: port.number, TargetPort: port.target, AppProtocol: protocol})
	}
	if spec.GetResolution() == networking.ServiceEntry_NONE {
		m.LoadBalancing = &workload.LoadBalancing{Mode: workload.LoadBalancing_PASSTHROUGH, HealthPolicy: workload.LoadBalancing_ALLOW_ALL}
	} else {
		m.LoadBalancing = t.annotatedDistribution(entry)
	}
	return s
}

// datagramAddresses returns the endpoints of an entry with a UDP port, if DNS can give them. A datagram to an allocated address is lost.
func datagramAddresses(entry *crd.ServiceEntry) (addresses []string) {
	if !hasUDPPort(entry) {
		return nil
	}
	for _, endpoint := range entry.Spec.GetEndpoints() {
		if _, err := netip.ParseAddr(endpoint.GetAddress()); err != nil {
			return nil
		}
		addresses = append(addresses, endpoint.GetAddress())
	}
	slices.Sort(addresses)
	return slices.Compact(addresses)
}

func isUDP(p *networking.ServicePort) bool { return strings.EqualFold(p.GetProtocol(), "UDP") }

func hasUDPPort(entry *crd.ServiceEntry) bool {
	return slices.ContainsFunc(entry.Spec.GetPorts(), isUDP)
}

// servicesOf returns the hosts of an entry that it has not lost to another claimant.
func (t *Translator) servicesOf(entry *crd.ServiceEntry) (out []*service) {
	for hostname := range sets.New(entry.Spec.GetHosts()...) {
		if s := madeFrom(t.resolved[hostname], source{fromServiceEntry, refOf(entry)}); s != nil {
			out = append(out, s)
		}
	}
	return out
}

// inlineWorkloads returns an entry's own endpoints. An entry that resolves by
// DNS and names no endpoints has each host as that host's endpoint.
func (t *Translator) inlineWorkloads(entry *crd.ServiceEntry) (out []*workload.Workload) {
	services := t.servicesOf(entry)
	if len(services) == 0 {
		return nil
	}
	listed := map[string]int{}
	add := func(endpoint *networking.WorkloadEntry, services []*service, mayHaveWaypoint bool) {
		w := t.endpointWorkload(endpoint, services)
		w.Uid = t.options.ClusterID + "/networking.istio.io/ServiceEntry/" + refOf(entry).String() + "/" + endpoint.GetAddress()
		if listed[endpoint.GetAddress()]++; listed[endpoint.GetAddress()] > 1 { // with other ports, say
			w.Uid += fmt.Sprint("/", listed[endpoint.GetAddress()])
		}
		w.WorkloadName = entry.Name
		var via *waypoint
		if mayHaveWaypoint {
			via = t.bindWorkload(w, entry.Namespace, endpoint.GetLabels())
		}
		t.finishWorkload(w, &entry.ObjectMeta, via, services, &workload.WorkloadExtras{ExportedTo: services[0].audience})
		out = append(out, w)
	}
	spec := entry.Spec
	for _, endpoint := range spec.GetEndpoints() {
		add(endpoint, services, true)
	}
	byDNS := spec.GetResolution() != networking.ServiceEntry_NONE && spec.GetResolution() != networking.ServiceEntry_STATIC
	if byDNS && len(spec.GetEndpoints()) == 0 && spec.GetWorkloadSelector() == nil {
		for _, s := range services {
			add(&networking.WorkloadEntry{Address: s.message.Hostname}, []*service{s}, false)
		}
	}
	return out
}

func (t *Translator) entryUID(r ref) string {
	return t.options.ClusterID + "/networking.istio.io/WorkloadEntry/" + r.String()
}

func entryLabels(entry *crd.WorkloadEntry) map[string]string {
	if len(entry.Spec.GetLabels()) == 0 {
		return entry.Labels
	}
	labels := maps.Clone(entry.Spec.GetLabels())
	maps.Copy(labels, entry.Labels)
	return labels
}

func (t *Translator) entryWorkload(entry *crd.WorkloadEntry) *workload.Workload {
	if checkWorkloadEntry(entry) != nil {
		return nil
	}
	meta := entry.ObjectMeta
	meta.Labels = entryLabels(entry)
	services := t.serviceMatcher.match(meta.Namespace, meta.Labels)
	w := t.endpointWorkload(entry.Spec, services)
	w.Uid = t.entryUID(refOf(entry))
	w.WorkloadName = firstLabel(meta.Annotations, firstLabel(meta.Labels, meta.Name, labelWorkloadName), "istio.io/autoRegistrationGroup")
	t.finishWorkload(w, &meta, t.bindWorkload(w, meta.Namespace, meta.Labels), services, &workload.WorkloadExtras{})
	return w
}

func (t *Translator) endpointWorkload(endpoint *networking.WorkloadEntry, services []*service) *workload.Workload {
	place := strings.Split(endpoint.GetLocality()+"//", "/")
	w := &workload.Workload{
		Addresses:      parseAddresses([]string{endpoint.GetAddress()}),
		Network:        cmp.Or(endpoint.GetNetwork(), t.network),
		ServiceAccount: endpoint.GetServiceAccount(),
		Locality:       locality(place[0], place[1], place[2]),
	}
	if w.Addresses == nil {
		w.Hostname = endpoint.GetAddress()
	}
	if weight := endpoint.GetWeight(); weight > 0 {
		w.Capacity = wrapperspb.UInt32(weight)
	}
	w.Services = memberships(services, func(_ *service, port servicePort) (uint32, bool) {
		if number, ok := endpoint.GetPorts()[cmp.Or(port.targetName, port.name)]; ok {
			return number, true
		}
		return port.target, port.targetName == ""
	})
	return w
}
