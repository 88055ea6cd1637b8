package manifests

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

// otherKinds lists what else there is in the groups that hold the mesh's kinds.
var otherKinds = map[string][]string{
	"": {
		"Binding", "ComponentStatus", "Config", "LimitRange", "List", "PersistentVolume", "PersistentVolumeClaim",
		"PodTemplate", "ReplicationController", "ResourceQuota",
	},
	"networking.istio.io": {"DestinationRule", "EnvoyFilter", "Gateway", "ProxyConfig", "Sidecar", "VirtualService"},
	"security.istio.io":   {"RequestAuthentication"},
}

// resourceOf returns nil for a kind that is none of the mesh's business. A near
// miss is an error, since ignoring a misspelt policy would leave a pod open.
func resourceOf(apiVersion, kind string) (*resource.Type, error) {
	gv, err := schema.ParseGroupVersion(apiVersion)
	if err != nil || gv.Version == "" || gv.Group != "" && len(validation.IsDNS1123Subdomain(gv.Group)) > 0 {
		return nil, fmt.Errorf("kind %q has the invalid apiVersion %q", kind, apiVersion)
	}
	others, familiar := otherKinds[gv.Group]
	r := resource.Find(func(r *resource.Type) bool { return strings.EqualFold(r.GVK.Kind, kind) })
	switch {
	case slices.Contains(others, kind):
		return nil, nil
	case r == nil && familiar:
		return nil, fmt.Errorf("%s has no kind %q", gv, kind)
	case r == nil:
		return nil, nil
	case r.GVK.Group == gv.Group && r.GVK.Kind == kind:
		return r, nil
	case r.GVK.Group == gv.Group || familiar || strings.Contains(gv.Group, "istio"):
		return nil, fmt.Errorf("unknown kind %q in %q: write kind: %s and apiVersion: %s", kind, apiVersion, r.GVK.Kind, r.GVK.GroupVersion())
	}
	return nil, nil
}

// admit does for a manifest what the API server does on a write, as far as the
// mesh can tell: it checks the object and fills in defaults.
func admit(r *resource.Type, o resource.Instance) error {
	o.GetObjectKind().SetGroupVersionKind(r.GVK)
	o.SetResourceVersion("")
	o.SetManagedFields(nil)
	if r.Namespaced {
		o.SetNamespace(cmp.Or(o.GetNamespace(), metav1.NamespaceDefault))
	} else {
		o.SetNamespace("")
	}
	if o.GetName() == "" {
		return errors.New("metadata.name is missing")
	}
	if o.GetUID() == "" {
		o.SetUID(deriveUID(resource.KeyOf(r, o).String()))
	}
	faults := []error{check("name", o.GetName(), validation.IsDNS1123Subdomain)}
	if r.Namespaced {
		faults = append(faults, check("namespace", o.GetNamespace(), validation.IsDNS1123Label))
	}
	for _, name := range slices.Sorted(maps.Keys(o.GetLabels())) {
		faults = append(faults, check("label", name, validation.IsQualifiedName), check("label value", o.GetLabels()[name], validation.IsValidLabelValue))
	}

	switch o := o.(type) {
	case *corev1.Namespace:
		faults = append(faults, check("name", o.Name, validation.IsDNS1123Label))
		metav1.SetMetaDataLabel(&o.ObjectMeta, corev1.LabelMetadataName, o.Name)
	case *corev1.Pod:
		faults = append(faults, admitPod(o)...)
	case *corev1.Service:
		faults = append(faults, admitService(o)...)
	case *discoveryv1.EndpointSlice:
		for i := range o.Ports {
			port := &o.Ports[i]
			port.Name, port.Protocol = cmp.Or(port.Name, new("")), cmp.Or(port.Protocol, new(corev1.ProtocolTCP))
		}
	case *corev1.Secret:
		for name, text := range o.StringData {
			if o.Data == nil {
				o.Data = map[string][]byte{}
			}
			o.Data[name] = []byte(text)
		}
		o.StringData = nil
	}
	return cmp.Or(faults...)
}

func check(what, value string, rule func(string) []string) error {
	if faults := rule(value); len(faults) > 0 {
		why, _, _ := strings.Cut(faults[0], " (e.g.")
		return fmt.Errorf("invalid %s %q: %s", what, value, why)
	}
	return nil
}

func isIP(value string) []string {
	if addr, err := netip.ParseAddr(value); err != nil || addr.Zone() != "" {
		return []string{"not an IP address"}
	}
	return nil
}

func checkPort(port int32) error {
	if port < 1 || port > 65535 {
		return fmt.Errorf(`invalid port "%d": it must be from 1 to 65535`, port)
	}
	return nil
}

func admitPod(pod *corev1.Pod) (faults []error) {
	spec, status := &pod.Spec, &pod.Status
	spec.ServiceAccountName = cmp.Or(spec.ServiceAccountName, spec.DeprecatedServiceAccount, "default")
	faults = append(faults, check("service account", spec.ServiceAccountName, validation.IsDNS1123Subdomain))
	if spec.NodeName != "" {
		faults = append(faults, check("node name", spec.NodeName, validation.IsDNS1123Subdomain))
	}
	for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
		for i := range container.Ports {
			port := &container.Ports[i]
			port.Protocol = cmp.Or(port.Protocol, corev1.ProtocolTCP)
			faults = append(faults, checkPort(port.ContainerPort))
		}
	}
	if len(status.PodIPs) > 0 {
		status.PodIP = cmp.Or(status.PodIP, status.PodIPs[0].IP)
	} else if status.PodIP != "" {
		status.PodIPs = []corev1.PodIP{{IP: status.PodIP}}
	}
	for _, ip := range status.PodIPs {
		faults = append(faults, check("pod IP", ip.IP, isIP))
	}
	return faults
}

func admitService(service *corev1.Service) (faults []error) {
	spec := &service.Spec
	spec.Type = cmp.Or(spec.Type, corev1.ServiceTypeClusterIP)
	for i := range spec.Ports {
		port := &spec.Ports[i]
		port.Protocol = cmp.Or(port.Protocol, corev1.ProtocolTCP)
		if port.TargetPort.IntVal == 0 && port.TargetPort.StrVal == "" {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
		faults = append(faults, checkPort(port.Port))
		if port.TargetPort.Type == intstr.String {
			faults = append(faults, check("target port name", port.TargetPort.StrVal, validation.IsValidPortName))
		} else {
			faults = append(faults, checkPort(port.TargetPort.IntVal))
		}
	}
	if len(spec.ClusterIPs) > 0 {
		spec.ClusterIP = cmp.Or(spec.ClusterIP, spec.ClusterIPs[0])
	} else if spec.ClusterIP != "" {
		spec.ClusterIPs = []string{spec.ClusterIP}
	}
	var families []corev1.IPFamily
	for _, ip := range spec.ClusterIPs {
		if ip == corev1.ClusterIPNone {
			continue
		}
		faults = append(faults, check("cluster IP", ip, isIP))
		if strings.Contains(ip, ":") {
			families = append(families, corev1.IPv6Protocol)
		} else {
			families = append(families, corev1.IPv4Protocol)
		}
	}
	if spec.ClusterIP == corev1.ClusterIPNone {
		// The API server gives a headless Service one family, unless it asks for two or selects no pods.
		families = []corev1.IPFamily{corev1.IPv4Protocol}
		if policy := spec.IPFamilyPolicy; policy == nil && len(spec.Selector) == 0 || policy != nil && *policy != corev1.IPFamilyPolicySingleStack {
			families = append(families, corev1.IPv6Protocol)
		}
	}
	if len(spec.IPFamilies) == 0 {
		spec.IPFamilies = families
	}
	return faults
}

func deriveUID(seed string) types.UID {
	h := sha256.Sum256([]byte(seed))
	return types.UID(fmt.Sprintf("%x-%x-%x-%x-%x", h[0:4], h[4:6], h[6:8], h[8:10], h[10:16]))
}

func newDocument(r *resource.Type, o resource.Instance) (*document, error) {
	data, err := json.Marshal(o)
	doc := &document{key: resource.KeyOf(r, o), json: data}
	switch o := o.(type) {
	case *corev1.Pod:
		doc.node = o.Spec.NodeName
	case *corev1.Service:
		doc.clusterIP = o.Spec.ClusterIP
		doc.needsIP = doc.clusterIP == "" && o.Spec.Type != corev1.ServiceTypeExternalName
	}
	return doc, err
}

// impliedDocument stands for a Namespace or a Node that manifests only mention.
func impliedDocument(k resource.Key) *document {
	o := k.NewObject()
	o.SetName(k.Name)
	_ = admit(k.Type, o) // The name was checked where it was mentioned.
	doc, _ := newDocument(k.Type, o)
	return doc
}

// withClusterIP gives a Service an address in 10.96.0.0/16. The address comes
// from the name, so that every reader of the directory picks the same one.
func withClusterIP(doc *document, taken map[string]bool) *document {
	h := sha256.Sum256([]byte(doc.key.String()))
	for n, tries := binary.BigEndian.Uint16(h[:]), 0; tries < 1<<16; n, tries = n+1, tries+1 {
		high, low := byte(n>>8), byte(n)
		ip := netip.AddrFrom4([4]byte{10, 96, high, low}).String()
		// The first 256 are by custom those that people choose themselves.
		if high == 0 || low == 0 || low == 255 || taken[ip] {
			continue
		}
		taken[ip] = true
		out := *doc
		out.json = mergeJSON(doc.json, fmt.Appendf(nil, `{"spec":{"clusterIP":%q,"clusterIPs":[%[1]q],"ipFamilies":["IPv4"]}}`, ip))
		return &out
	}
	return doc
}
