package vmregistry

import (
	"cmp"
	"fmt"
	"maps"
	"time"

	"google.golang.org/protobuf/proto"
	networking "istio.io/api/networking/v1alpha3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds"
)

const (
	// registeredLabel marks the entries that control may change and delete.
	registeredLabel = "ambientd.io/registered"

	groupAnnotation = "istio.io/autoRegistrationGroup"
	connectedAt     = "istio.io/connectedAt"
	disconnectedAt  = "istio.io/disconnectedAt"
	redirection     = "ambient.istio.io/redirection"
)

func entryName(p xdsserver.Proxy) (string, error) {
	if !p.IP.IsGlobalUnicast() {
		return "", fmt.Errorf("other machines cannot reach %s; set INSTANCE_IP", p.IP)
	}
	name := xds.EntryName(p.Group, p.IP, p.Network)
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return "", fmt.Errorf("entry name %q: %s", name, problems[0])
	}
	return name, nil
}

// newEntry takes only the address and the network from the VM. Labels choose its policies, so they are the group's.
func newEntry(group *crd.WorkloadGroup, p xdsserver.Proxy, name string) *crd.WorkloadEntry {
	spec := &networking.WorkloadEntry{}
	if template := group.Spec.GetTemplate(); template != nil {
		spec = proto.CloneOf(template)
	}
	spec.Address = p.IP.String()
	spec.ServiceAccount = p.Caller.ServiceAccount
	spec.Network = cmp.Or(spec.Network, p.Network)

	labels, annotations := map[string]string{}, map[string]string{}
	maps.Copy(labels, group.Spec.GetMetadata().GetLabels())
	labels[registeredLabel] = "true"
	maps.Copy(annotations, group.Spec.GetMetadata().GetAnnotations())
	annotations[groupAnnotation] = group.Name
	annotations[connectedAt] = p.Connected.UTC().Format(time.RFC3339Nano)
	annotations[redirection] = "enabled"
	return &crd.WorkloadEntry{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.istio.io/v1", Kind: "WorkloadEntry"},
		ObjectMeta: metav1.ObjectMeta{Namespace: group.Namespace, Name: name, Labels: labels, Annotations: annotations},
		Spec:       spec,
	}
}

// timeOf returns the zero time for an annotation that is absent or unreadable.
func timeOf(entry *crd.WorkloadEntry, annotation string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, entry.Annotations[annotation])
	return t
}
