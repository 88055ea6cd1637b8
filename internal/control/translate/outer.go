package translate

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// outerAddresses lists the ways to a Service that kube-proxy opens beside its cluster IPs.
func outerAddresses(o *corev1.Service) (out []*workload.ServiceExtras_Outer) {
	ranges := o.Spec.LoadBalancerSourceRanges
	if annotated := o.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]; len(ranges) == 0 && annotated != "" {
		ranges = strings.Split(annotated, ",")
	}
	for _, p := range o.Spec.Ports {
		if !isTCP(p.Protocol) {
			continue
		}
		add := func(address string, ranges []string) {
			ip, err := netip.ParseAddr(address)
			if err != nil {
				return
			}
			outer := &workload.ServiceExtras_Outer{Address: ip.AsSlice(), Port: uint32(p.Port), ServicePort: uint32(p.Port)}
			for _, text := range ranges {
				outer.SourceRanges = append(outer.SourceRanges, strings.TrimSpace(text))
			}
			out = append(out, outer)
		}
		if validPort(uint32(p.NodePort)) {
			local := o.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
			out = append(out, &workload.ServiceExtras_Outer{Port: uint32(p.NodePort), ServicePort: uint32(p.Port), Local: local})
		}
		for _, address := range o.Spec.ExternalIPs {
			add(address, nil)
		}
		for _, ingress := range o.Status.LoadBalancer.Ingress {
			// In the mode Proxy the balancer must see the connection: it may end TLS, or add a header.
			if o.Spec.Type == corev1.ServiceTypeLoadBalancer && (ingress.IPMode == nil || *ingress.IPMode == corev1.LoadBalancerIPModeVIP) {
				add(ingress.IP, ranges)
			}
		}
	}
	return out
}

func hasNodePort(o *corev1.Service) bool {
	return o != nil && slices.ContainsFunc(o.Spec.Ports, func(p corev1.ServicePort) bool { return p.NodePort != 0 })
}

func hostIPs(pod *corev1.Pod) (ips []netip.Addr) {
	texts := []string{pod.Status.HostIP}
	for _, ip := range pod.Status.HostIPs {
		texts = append(texts, ip.IP)
	}
	for _, text := range texts {
		if ip, err := netip.ParseAddr(text); err == nil && !slices.Contains(ips, ip) {
			ips = append(ips, ip)
		}
	}
	return ips
}

func hostPorts(pod *corev1.Pod) (out []*workload.WorkloadExtras_HostPort) {
	for _, port := range listedPorts(pod) {
		if !validPort(uint32(port.HostPort)) {
			continue
		}
		only, _ := netip.ParseAddr(port.HostIP)
		for _, ip := range hostIPs(pod) {
			// The pod may write any address, but the port mapper catches only the node's own.
			if !only.IsValid() || only == ip || only.IsUnspecified() && only.Is4() == ip.Is4() {
				out = append(out, &workload.WorkloadExtras_HostPort{Address: ip.AsSlice(), Port: uint32(port.HostPort), TargetPort: uint32(port.ContainerPort)})
			}
		}
	}
	return out
}

// countHostIPs follows the nodes' addresses, as their pods report them. Each is known as NODE/ADDRESS.
func (t *Translator) countHostIPs(pod *corev1.Pod, by int) {
	for _, ip := range hostIPs(pod) {
		r := ref{pod.Spec.NodeName, ip.String()}
		t.podsAtHostIP[r] += by
		if n := t.podsAtHostIP[r]; n == 0 || n == by {
			t.stale.Insert(source{fromHostIP, r})
		}
		if t.podsAtHostIP[r] == 0 {
			delete(t.podsAtHostIP, r)
		}
	}
}

func (t *Translator) markHostIPs() {
	for r := range t.podsAtHostIP {
		t.stale.Insert(source{fromHostIP, r})
	}
}

func (t *Translator) hostIPUID(r ref) string { return t.options.ClusterID + "//Node/" + r.String() }

// hostIPWorkload returns nil while no proxy needs to know the nodes.
func (t *Translator) hostIPWorkload(r ref) *workload.Workload {
	if t.podsAtHostIP[r] == 0 || t.nodeUsers == 0 && t.options.defaultEgress == workload.EgressMode_EGRESS_ALLOW {
		return nil
	}
	return &workload.Workload{
		Uid: t.hostIPUID(r), Name: r.namespace, Node: r.namespace, Addresses: parseAddresses([]string{r.name}), Network: t.network,
		ClusterId: t.options.ClusterID, NetworkMode: workload.NetworkMode_HOST_NETWORK,
		Extensions: workload.Extend(nil, workload.WorkloadExtension, &workload.WorkloadExtras{Node: true}),
	}
}

// affinitySeconds is 0 for a Service with no session affinity.
func affinitySeconds(spec *corev1.ServiceSpec) uint32 {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	var seconds int32
	if c := spec.SessionAffinityConfig; c != nil && c.ClientIP != nil && c.ClientIP.TimeoutSeconds != nil {
		seconds = max(*c.ClientIP.TimeoutSeconds, 0)
	}
	return uint32(cmp.Or(seconds, corev1.DefaultClientIPServiceAffinitySeconds))
}
