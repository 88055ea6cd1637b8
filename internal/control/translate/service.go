package translate

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

const annotationDistribution = "networking.istio.io/traffic-distribution"

// service is one object's claim to a hostname, with what its endpoints need to know.
type service struct {
	key      string
	source   source
	object   metav1.Object
	message  *workload.Service
	selector map[string]string
	ports    []servicePort
	waypoint *waypoint
	// audience is the namespaces that see it, or nil for all. shared says that other entries have the same key.
	audience []string
	shared   bool
}

type servicePort struct {
	name       string
	number     uint32
	target     uint32 // 0 when targetName is set
	targetName string
}

func (t *Translator) serviceHostname(r ref) string {
	return r.name + "." + r.namespace + ".svc." + t.options.ClusterDomain
}

func (t *Translator) kubernetesService(r ref) *service {
	if s := inNamespace(t.resolved[t.serviceHostname(r)], r.namespace); s != nil && s.source.kind == fromService {
		return s
	}
	return nil
}

func (t *Translator) fromService(o *corev1.Service) *service {
	spec := &o.Spec
	if spec.Type == corev1.ServiceTypeExternalName {
		return nil
	}
	m := &workload.Service{Name: o.Name, Namespace: o.Namespace, Hostname: t.serviceHostname(refOf(o))}
	s := &service{object: o, message: m, selector: spec.Selector}
	ips := spec.ClusterIPs
	if len(ips) == 0 {
		ips = []string{spec.ClusterIP}
	}
	for _, ip := range ips {
		if addr, err := netip.ParseAddr(ip); err == nil {
			m.Addresses = append(m.Addresses, &workload.NetworkAddress{Network: t.network, Address: addr.AsSlice()})
		}
	}
	for _, p := range spec.Ports {
		// The proxy carries only TCP, so a UDP port would open a way that the Service does not have.
		if isTCP(p.Protocol) {
			port := servicePort{p.Name, uint32(p.Port), uint32(p.TargetPort.IntVal), p.TargetPort.StrVal}
			s.ports = append(s.ports, port)
			m.Ports = append(m.Ports, &workload.Port{ServicePort: port.number, TargetPort: port.target, AppProtocol: portProtocol(p)})
		}
	}
	switch {
	case len(spec.IPFamilies) > 1:
		m.IpFamilies = workload.IPFamilies_DUAL
	case slices.Contains(spec.IPFamilies, corev1.IPv4Protocol):
		m.IpFamilies = workload.IPFamilies_IPV4_ONLY
	case slices.Contains(spec.IPFamilies, corev1.IPv6Protocol):
		m.IpFamilies = workload.IPFamilies_IPV6_ONLY
	}

	if policy := spec.InternalTrafficPolicy; policy != nil && *policy == corev1.ServiceInternalTrafficPolicyLocal {
		m.LoadBalancing = &workload.LoadBalancing{
			Mode:              workload.LoadBalancing_STRICT,
			RoutingPreference: []workload.LoadBalancing_Scope{workload.LoadBalancing_NODE},
		}
	} else if spec.TrafficDistribution != nil {
		m.LoadBalancing = distribution(*spec.TrafficDistribution)
	}
	m.LoadBalancing = cmp.Or(m.LoadBalancing, t.annotatedDistribution(o))
	if spec.PublishNotReadyAddresses {
		m.LoadBalancing = cmp.Or(m.LoadBalancing, &workload.LoadBalancing{})
		m.LoadBalancing.HealthPolicy = workload.LoadBalancing_ALLOW_ALL
	}
	m.Extensions = workload.Extend(nil, workload.ServiceExtension, &workload.ServiceExtras{AffinitySeconds: affinitySeconds(spec), Outer: outerAddresses(o)})
	s.waypoint, _ = t.bindService(m, o)
	return s
}

func (t *Translator) annotatedDistribution(o metav1.Object) *workload.LoadBalancing {
	return distribution(cmp.Or(o.GetAnnotations()[annotationDistribution], t.namespace(o.GetNamespace()).Annotations[annotationDistribution]))
}

func distribution(name string) *workload.LoadBalancing {
	scopes := []workload.LoadBalancing_Scope{workload.LoadBalancing_NETWORK, workload.LoadBalancing_REGION, workload.LoadBalancing_ZONE}
	switch strings.ToLower(name) {
	case "preferclose", "prefersamezone":
	case "prefersamenode":
		scopes = append(scopes, workload.LoadBalancing_SUBZONE, workload.LoadBalancing_NODE)
	default:
		return nil
	}
	return &workload.LoadBalancing{Mode: workload.LoadBalancing_FAILOVER, RoutingPreference: scopes}
}

// portProtocol reads a port's appProtocol, or else its name up to the first dash.
func portProtocol(port corev1.ServicePort) workload.AppProtocol {
	name := port.Name
	if port.AppProtocol != nil {
		name = *port.AppProtocol
	}
	switch name {
	case "kubernetes.io/h2c":
		return workload.AppProtocol_HTTP2
	case "kubernetes.io/ws":
		return workload.AppProtocol_HTTP11
	case "kubernetes.io/wss":
		return workload.AppProtocol_TLS
	}
	if strings.HasPrefix(strings.ToLower(name), "grpc-web") {
		return workload.AppProtocol_UNKNOWN
	}
	name, _, _ = strings.Cut(name, "-")
	protocol, known := namedProtocol(name)
	// SMTP, DNS, MySQL and MongoDB: a waypoint must not wait for the client to speak.
	if !known && slices.Contains([]int32{25, 53, 3306, 27017}, port.Port) {
		return workload.AppProtocol_TCP
	}
	return protocol
}

func namedProtocol(name string) (protocol workload.AppProtocol, known bool) {
	switch strings.ToLower(name) {
	case "http":
		return workload.AppProtocol_HTTP11, true
	case "http2":
		return workload.AppProtocol_HTTP2, true
	case "grpc":
		return workload.AppProtocol_GRPC, true
	case "https", "tls":
		return workload.AppProtocol_TLS, true
	case "tcp":
		return workload.AppProtocol_TCP, true
	case "udp", "http_proxy", "mongo", "redis", "mysql":
		return workload.AppProtocol_UNKNOWN, true
	}
	return workload.AppProtocol_UNKNOWN, false
}
