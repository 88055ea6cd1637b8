// Package corpus holds clusters to test translation with: written cases that
// state their right outcome, and seeded random ones. The unit tests translate
// them directly. The parity test gives them to an API server, and compares what
// control and istiod make of them.
package corpus

import (
	"embed"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/kube/crd"
)

//go:embed cases/*.yaml
var files embed.FS

// Fields is a JSON object.
type Fields = map[string]any

// Settings are what a case needs of the control plane.
type Settings struct {
	MeshConfig         string
	DryRunPolicies     bool
	AutoAllowWaypoints bool
}

// Case is one cluster and what must come of it.
type Case struct {
	Name string
	Settings
	// Objects are in short form: {Pod: namespace/name, labels: ..., spec: ...}.
	// One marked "newer" is younger than all that come before it.
	Objects []Fields
	// Want gives fields of resources by name. Null is an absent field or resource.
	Want map[string]Fields
	// Problems gives a part of the report on each object that has one.
	Problems map[string]string
	// Differs names the resources that istiod builds otherwise.
	Differs []string
	// Invalid marks objects that Istio's resource definitions would refuse.
	Invalid bool
}

// Cases returns the written cases.
func Cases() ([]Case, error) {
	entries, err := files.ReadDir("cases")
	if err != nil {
		return nil, err
	}
	var all []Case
	for _, entry := range entries {
		data, err := files.ReadFile("cases/" + entry.Name())
		if err != nil {
			return nil, err
		}
		var cases []Case
		if err := yaml.UnmarshalStrict(data, &cases); err != nil {
			return nil, fmt.Errorf("%s: %w", entry.Name(), err)
		}
		all = append(all, cases...)
	}
	return all, nil
}

var kinds = map[string]struct {
	apiVersion string
	new        func() metav1.Object
}{
	"Pod":                 {"v1", func() metav1.Object { return new(corev1.Pod) }},
	"Node":                {"v1", func() metav1.Object { return new(corev1.Node) }},
	"Namespace":           {"v1", func() metav1.Object { return new(corev1.Namespace) }},
	"Service":             {"v1", func() metav1.Object { return new(corev1.Service) }},
	"EndpointSlice":       {"discovery.k8s.io/v1", func() metav1.Object { return new(discoveryv1.EndpointSlice) }},
	"NetworkPolicy":       {"networking.k8s.io/v1", func() metav1.Object { return new(networkingv1.NetworkPolicy) }},
	"ServiceEntry":        {"networking.istio.io/v1", func() metav1.Object { return new(crd.ServiceEntry) }},
	"WorkloadEntry":       {"networking.istio.io/v1", func() metav1.Object { return new(crd.WorkloadEntry) }},
	"AuthorizationPolicy": {"security.istio.io/v1", func() metav1.Object { return new(crd.AuthorizationPolicy) }},
	"PeerAuthentication":  {"security.istio.io/v1", func() metav1.Object { return new(crd.PeerAuthentication) }},
	"Gateway":             {"gateway.networking.k8s.io/v1", func() metav1.Object { return new(crd.Gateway) }},
	"GatewayClass":        {"gateway.networking.k8s.io/v1", func() metav1.Object { return new(crd.GatewayClass) }},
}

// Manifests returns the case's objects in full. The UID of each is its name.
func (c Case) Manifests() (out []Fields) {
	age := 0
	for _, short := range c.Objects {
		if short["newer"] == true {
			age++
		}
		meta := Fields{"creationTimestamp": time.Unix(int64(1e9+age), 0).UTC().Format(time.RFC3339)}
		full := Fields{"metadata": meta}
		for field, value := range short {
			switch kind, isKind := kinds[field]; {
			case isKind:
				full["kind"], full["apiVersion"], meta["name"] = field, kind.apiVersion, value
				if namespace, name, ok := strings.Cut(value.(string), "/"); ok {
					meta["namespace"], meta["name"] = namespace, name
				}
				meta["uid"] = meta["name"]
			case strings.Contains(" labels annotations generateName ownerReferences deletionTimestamp ", " "+field+" "):
				meta[field] = value
			case field == "ip":
				full["status"] = Fields{"phase": "Running", "podIP": value, "conditions": []any{Fields{"type": "Ready", "status": "True"}}}
			case field != "newer":
				full[field] = value
			}
		}
		out = append(out, full)
	}
	return out
}

// Decode returns the case's objects as an informer would hold them.
func (c Case) Decode() (out []metav1.Object, err error) {
	for _, manifest := range c.Manifests() {
		o, err := Decode(manifest)
		if err != nil {
			return nil, err
		}
		out = append(out, o)
	}
	return out, nil
}

// Decode returns a manifest as an informer would hold it.
func Decode(manifest Fields) (metav1.Object, error) {
	o := kinds[manifest["kind"].(string)].new()
	data, err := json.Marshal(manifest)
	if err == nil {
		err = json.Unmarshal(data, o)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", data, err)
	}
	return o, nil
}

// Render returns a message as the cases write it: as JSON, with readable addresses.
func Render(m proto.Message) Fields {
	var fields Fields
	data, _ := protojson.Marshal(m)
	_ = json.Unmarshal(data, &fields)
	return showAddresses("", fields).(Fields)
}

func showAddresses(field string, value any) any {
	switch value := value.(type) {
	case Fields:
		for name, inner := range value {
			value[name] = showAddresses(name, inner)
		}
	case []any:
		for i, inner := range value {
			value[i] = showAddresses(field, inner)
		}
	case string:
		var raw []byte
		if strings.HasPrefix(field, "address") && json.Unmarshal([]byte(`"`+value+`"`), &raw) == nil {
			if addr, ok := netip.AddrFromSlice(raw); ok {
				return addr.String()
			}
		}
	}
	return value
}
