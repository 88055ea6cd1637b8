package translate

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Defaults for Options.
const (
	DefaultClusterID = "Kubernetes"
	DefaultDomain    = "cluster.local"
	DefaultNamespace = "istio-system"
	DefaultRevision  = "default"
)

// Options are the settings of a mesh. The zero value is Istio's default mesh.
type Options struct {
	ClusterID     string
	ClusterDomain string
	TrustDomain   string
	Revision      string
	// SystemNamespace names the local network in its topology.istio.io/network label.
	SystemNamespace string
	// RootNamespace holds mesh-wide policies. The default is SystemNamespace.
	RootNamespace string
	// DryRunPolicies sends policies that are marked as dry runs.
	DryRunPolicies bool
	// AutoAllowWaypoints gives workloads an ALLOW policy for their waypoints.
	AutoAllowWaypoints bool
	AppPortTunnels     AppPortTunnels
	// MeshConfig is what ReadMeshConfig last read, so that a copy made through JSON can read it again.
	MeshConfig string

	discovery         []labels.Selector
	visibilityRules   []visibilityRule
	defaultVisibility visibility
	defaultExportTo   []string
	defaultEgress     workload.EgressMode
}

// WithDefaults fills in the settings that are empty.
func (o Options) WithDefaults() Options {
	o.ClusterID = cmp.Or(o.ClusterID, DefaultClusterID)
	o.ClusterDomain = cmp.Or(o.ClusterDomain, DefaultDomain)
	o.TrustDomain = cmp.Or(o.TrustDomain, DefaultDomain)
	o.Revision = cmp.Or(o.Revision, DefaultRevision)
	o.SystemNamespace = cmp.Or(o.SystemNamespace, DefaultNamespace)
	o.RootNamespace = cmp.Or(o.RootNamespace, o.SystemNamespace)
	return o
}

// visibility tells who sees a namespace's ServiceEntries. Any other value is public.
type visibility string

const (
	visibleToNone      visibility = "NONE"
	visibleToNamespace visibility = "NAMESPACE"
)

func (v visibility) check() error {
	if !slices.Contains([]visibility{"", "VISIBILITY_UNSPECIFIED", "PUBLIC", visibleToNamespace, visibleToNone}, v) {
		return fmt.Errorf("serviceEntryVisibility: %q is not PUBLIC, NAMESPACE or NONE", v)
	}
	return nil
}

type visibilityRule struct {
	visibility visibility
	all        []labels.Selector
}

// meshConfig has the keys of Istio's mesh configuration that bear on layer 4.
type meshConfig struct {
	DefaultServiceExportTo []string                `json:"defaultServiceExportTo"`
	DiscoverySelectors     []*metav1.LabelSelector `json:"discoverySelectors"`
	OutboundTrafficPolicy  struct{ Mode string }   `json:"outboundTrafficPolicy"`
	RootNamespace          string                  `json:"rootNamespace"`
	ServiceEntryVisibility struct {
		DefaultVisibility visibility
		Policies          []struct {
			Visibility    visibility
			MatchingRules []struct{ NamespaceSelector *metav1.LabelSelector }
		}
	} `json:"serviceEntryVisibility"`
	TrustDomain string `json:"trustDomain"`
}

// CheckMeshConfig refuses a mesh configuration with a key, at any depth, that ReadMeshConfig would ignore.
func CheckMeshConfig(data []byte) error {
	if err := yaml.UnmarshalStrict(data, new(meshConfig)); err != nil {
		var known []string
		for field := range reflect.TypeFor[meshConfig]().Fields() {
			known = append(known, field.Tag.Get("json"))
		}
		return fmt.Errorf("%.300w; keep only what has an effect: %s", err, strings.Join(known, ", "))
	}
	return nil
}

// ReadMeshConfig ignores the keys that it does not know. A setting that o already has is kept.
func (o *Options) ReadMeshConfig(data []byte) error {
	var config meshConfig
	if err := yaml.Unmarshal(data, &config); err != nil {
		return err
	}
	read := *o
	read.MeshConfig = string(data)
	read.RootNamespace = cmp.Or(o.RootNamespace, config.RootNamespace)
	read.TrustDomain = cmp.Or(o.TrustDomain, config.TrustDomain)
	read.discovery, read.visibilityRules = nil, nil
	for _, s := range config.DiscoverySelectors {
		selector, err := metav1.LabelSelectorAsSelector(s)
		if err != nil {
			return fmt.Errorf("discoverySelectors: %w", err)
		}
		read.discovery = append(read.discovery, selector)
	}
	switch mode := config.OutboundTrafficPolicy.Mode; mode {
	case "", "ALLOW_ANY":
		read.defaultEgress = workload.EgressMode_EGRESS_ALLOW
	case "REGISTRY_ONLY":
		read.defaultEgress = workload.EgressMode_EGRESS_RESTRICT
	default:
		return fmt.Errorf("outboundTrafficPolicy: the mode %.60q is not ALLOW_ANY or REGISTRY_ONLY", mode)
	}
	read.defaultExportTo = config.DefaultServiceExportTo
	if err := checkExportTo(read.defaultExportTo); err != nil {
		return fmt.Errorf("defaultServiceExportTo: %w", err)
	}
	read.defaultVisibility = config.ServiceEntryVisibility.DefaultVisibility
	if err := read.defaultVisibility.check(); err != nil {
		return err
	}
	for _, policy := range config.ServiceEntryVisibility.Policies {
		if err := policy.Visibility.check(); err != nil {
			return err
		}
		rule := visibilityRule{visibility: policy.Visibility}
		for _, match := range policy.MatchingRules {
			selector, err := metav1.LabelSelectorAsSelector(match.NamespaceSelector)
			if err != nil {
				return fmt.Errorf("serviceEntryVisibility: %w", err)
			}
			rule.all = append(rule.all, selector)
		}
		read.visibilityRules = append(read.visibilityRules, rule)
	}
	*o = read
	return nil
}

// Discovers reports whether the mesh reads the objects in a namespace. The root
// namespace always counts, so that no selector can switch off mesh-wide policy.
func (o Options) Discovers(namespace *corev1.Namespace) bool {
	return len(o.discovery) == 0 ||
		namespace.Name == cmp.Or(o.RootNamespace, o.SystemNamespace, DefaultNamespace) ||
		slices.ContainsFunc(o.discovery, func(s labels.Selector) bool { return s.Matches(labels.Set(namespace.Labels)) })
}

// Owns reports whether one of Istio's objects is meant for this revision.
func (o Options) Owns(object metav1.Object) bool {
	revision, labelled := object.GetLabels()["istio.io/rev"]
	return !labelled || revision == cmp.Or(o.Revision, DefaultRevision)
}

// namespace returns an object with no labels for a namespace that is not known.
func (t *Translator) namespace(name string) *corev1.Namespace {
	if namespace := t.namespaces.get(ref{name: name}); namespace != nil {
		return namespace
	}
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
}

func (t *Translator) discovered(namespace string) bool {
	return len(t.options.discovery) == 0 || t.options.Discovers(t.namespace(namespace))
}

func (t *Translator) visibility(namespace string) visibility {
	set := labels.Set(t.namespace(namespace).Labels)
	for _, rule := range t.options.visibilityRules {
		if !slices.ContainsFunc(rule.all, func(s labels.Selector) bool { return !s.Matches(set) }) {
			return rule.visibility
		}
	}
	return t.options.defaultVisibility
}

func checkExportTo(names []string) error {
	for _, name := range names {
		if name != "*" && name != "." && name != "~" && len(validation.IsDNS1123Label(name)) > 0 {
			return fmt.Errorf("exportTo has %q, which is not a namespace, \".\", \"*\" or \"~\"", name)
		}
	}
	return nil
}

// audienceOf returns the namespaces that see an entry, or nil for all, and whether there is any.
func (t *Translator) audienceOf(entry *crd.ServiceEntry) (audience []string, seen bool) {
	names := entry.Spec.GetExportTo()
	if len(names) == 0 {
		names = t.options.defaultExportTo
	}
	everywhere := len(names) == 0 || slices.Contains(names, "*")
	for _, name := range names {
		if name == "." {
			audience = append(audience, entry.Namespace)
		} else if name != "~" {
			audience = append(audience, name)
		}
	}
	switch visibility := t.visibility(entry.Namespace); {
	case visibility == visibleToNone:
		return nil, false
	case visibility == visibleToNamespace:
		return []string{entry.Namespace}, everywhere || slices.Contains(audience, entry.Namespace)
	case everywhere:
		return nil, true
	}
	slices.Sort(audience)
	return slices.Compact(audience), len(audience) > 0
}

// trustDomain returns the trust domain as a workload carries it.
func (t *Translator) trustDomain() string {
	if t.options.TrustDomain == DefaultDomain {
		return ""
	}
	return t.options.TrustDomain
}
