package translate

import (
	"cmp"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

const (
	annotationRedirection = "ambient.istio.io/redirection"
	labelTunnel           = "networking.istio.io/tunnel"
	labelWorkloadName     = "service.istio.io/workload-name"
)

func (t *Translator) podUID(r ref) string {
	return t.options.ClusterID + "//Pod/" + r.namespace + "/" + r.name
}

// podWorkload returns nil for a pod that has no address, or has given it up.
func (t *Translator) podWorkload(pod *corev1.Pod) *workload.Workload {
	var ips []string
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	if len(ips) == 0 {
		ips = []string{pod.Status.PodIP}
	}
	addresses := parseAddresses(ips)
	if addresses == nil || membership.HasFinished(pod) {
		return nil
	}
	w := &workload.Workload{
		Uid:            t.podUID(refOf(pod)),
		Addresses:      addresses,
		Network:        t.network,
		ServiceAccount: pod.Spec.ServiceAccountName,
		Node:           pod.Spec.NodeName,
		Locality:       t.localities[pod.Spec.NodeName],
		WorkloadName:   firstLabel(pod.Labels, ownerName(pod), labelWorkloadName),
	}
	ready := slices.ContainsFunc(pod.Status.Conditions, isReady)
	extras := &workload.WorkloadExtras{StillServing: ready && pod.DeletionTimestamp != nil}
	if isEnrolled(&pod.ObjectMeta) && !pod.Spec.HostNetwork {
		extras.HostPorts = hostPorts(pod)
		t.guard(pod, extras)
		extras.Joinable = !isShaped(pod)
	}
	if pod.DeletionTimestamp != nil || !ready {
		w.Status = workload.WorkloadStatus_UNHEALTHY
	}
	if pod.Spec.HostNetwork {
		w.NetworkMode = workload.NetworkMode_HOST_NETWORK
	}
	services := t.serviceMatcher.match(pod.Namespace, pod.Labels)
	zones := map[string]string{}
	for _, claim := range t.sliceClaims[refOf(pod)] {
		s := t.kubernetesService(claim.service)
		if s == nil || claim.uid != pod.UID {
			continue
		}
		if !slices.Contains(services, s) {
			services = append(services, s)
		}
		// Each IP family has a slice, and they come in no order.
		zones[s.key] = max(zones[s.key], claim.zones)
	}
	w.Services = memberships(services, func(s *service, port servicePort) (uint32, bool) {
		if port.targetName != "" {
			return containerPort(pod, port.targetName)
		}
		if number, ok := containerPort(pod, port.name); ok && s.source.kind == fromServiceEntry {
			return number, true
		}
		return port.target, true
	})
	t.finishWorkload(w, &pod.ObjectMeta, t.bindWorkload(w, pod.Namespace, pod.Labels), services, extras)
	w.Extensions = withZoneHints(w.Extensions, zones)
	return w
}

func hasNativeTunnel(meta *metav1.ObjectMeta) bool {
	return slices.Contains(strings.Split(meta.Labels[labelTunnel], ","), "http")
}

func isEnrolled(meta *metav1.ObjectMeta) bool {
	return meta.Annotations[annotationRedirection] == "enabled" || hasNativeTunnel(meta)
}

func isReady(c corev1.PodCondition) bool {
	return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
}

// finishWorkload fills in what pods and entries derive alike from their metadata.
func (t *Translator) finishWorkload(w *workload.Workload, meta *metav1.ObjectMeta, via *waypoint, services []*service, extras *workload.WorkloadExtras) {
	w.Name, w.Namespace = meta.Name, meta.Namespace
	w.ClusterId, w.TrustDomain = t.options.ClusterID, t.trustDomain()
	w.NetworkGateway = t.networkGatewayOf(w.Network)
	w.WorkloadType = workload.WorkloadType_POD
	w.CanonicalName = firstLabel(meta.Labels, w.WorkloadName, "service.istio.io/canonical-name", "app.kubernetes.io/name", "app")
	w.CanonicalRevision = firstLabel(meta.Labels, "latest", "service.istio.io/canonical-revision", "app.kubernetes.io/version", "version")
	w.NativeTunnel = hasNativeTunnel(meta)
	if isEnrolled(meta) {
		w.TunnelProtocol = workload.TunnelProtocol_HBONE
	}
	w.AuthorizationPolicies = slices.Concat(
		t.selectorPolicies(meta.Namespace, meta.Labels),
		t.peerPolicies(meta.Namespace, meta.Labels),
		waypointPolicyNames(via, services))
	extras.Memberships, extras.EgressMode = limitedMemberships(services), t.EgressMode(meta.Namespace)
	w.Extensions = workload.Extend(nil, workload.WorkloadExtension, extras)
}

// limitedMemberships hides an endpoint from those who see a host only through other entries.
func limitedMemberships(services []*service) (out []*workload.WorkloadExtras_Membership) {
	audiences := map[string][]string{}
	for _, s := range services {
		if s.shared && !slices.ContainsFunc(services, func(other *service) bool { return other.key == s.key && other.audience == nil }) {
			audiences[s.key] = append(audiences[s.key], s.audience...)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(audiences)) {
		out = append(out, &workload.WorkloadExtras_Membership{Service: key, ExportedTo: slices.Compact(slices.Sorted(slices.Values(audiences[key])))})
	}
	return out
}

// memberships maps each service's ports to a workload's. A port for which
// target has no answer is left out.
func memberships(services []*service, target func(*service, servicePort) (uint32, bool)) map[string]*workload.PortList {
	if len(services) == 0 {
		return nil
	}
	out := make(map[string]*workload.PortList, len(services))
	// Entries may share a key, and they come in no order.
	for _, s := range slices.SortedFunc(slices.Values(services), func(a, b *service) int { return strings.Compare(a.source.name, b.source.name) }) {
		list := cmp.Or(out[s.key], &workload.PortList{})
		for _, port := range s.ports {
			if number, ok := target(s, port); ok {
				list.Ports = append(list.Ports, &workload.Port{ServicePort: port.number, TargetPort: number})
			}
		}
		out[s.key] = list
	}
	return out
}

// parseAddresses returns nil unless every address is valid.
func parseAddresses(ips []string) (out [][]byte) {
	for _, ip := range ips {
		addr, err := netip.ParseAddr(ip)
		if err != nil {
			return nil
		}
		out = append(out, addr.AsSlice())
	}
	return out
}

// listedPorts returns the TCP ports that have a name or a host port, in the order in which a name is looked up.
func listedPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	add := func(c *corev1.Container) {
		for _, port := range c.Ports {
			if (port.Name != "" || port.HostPort != 0) && isTCP(port.Protocol) {
				ports = append(ports, port)
			}
		}
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i])
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
			add(c)
		}
	}
	return ports
}

func isTCP(protocol corev1.Protocol) bool { return protocol == corev1.ProtocolTCP || protocol == "" }

func containerPort(pod *corev1.Pod, name string) (uint32, bool) {
	for _, port := range listedPorts(pod) {
		if port.Name == name && name != "" {
			return uint32(port.ContainerPort), true
		}
	}
	return 0, false
}

var scheduledJob = regexp.MustCompile(`^(.+)-\d{8,10}$`)

// ownerName returns the name of what the user made: a Deployment, say, and not its ReplicaSet.
func ownerName(pod *corev1.Pod) string {
	owner := metav1.GetControllerOfNoCopy(pod)
	if pod.GenerateName == "" || owner == nil {
		return pod.Name
	}
	switch owner.Kind {
	case "ReplicaSet":
		for _, label := range []string{"pod-template-hash", "rollouts-pod-template-hash"} {
			if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels[label]); ok && name != "" {
				return name
			}
		}
	case "ReplicationController":
		if name := pod.Labels["deploymentconfig"]; name != "" {
			return name
		}
	case "Job":
		if m := scheduledJob.FindStringSubmatch(owner.Name); m != nil {
			return m[1]
		}
	}
	return owner.Name
}

func nodeLocality(node *corev1.Node) *workload.Locality {
	return locality(node.Labels[corev1.LabelTopologyRegion], node.Labels[corev1.LabelTopologyZone], node.Labels["topology.istio.io/subzone"])
}

func locality(region, zone, subzone string) *workload.Locality {
	if region == "" && zone == "" && subzone == "" {
		return nil
	}
	return &workload.Locality{Region: region, Zone: zone, Subzone: subzone}
}
