package resource

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
)

// Key names one object.
type Key struct {
	*Type
	Namespace, Name string
}

func KeyOf(t *Type, o metav1.Object) Key { return Key{t, o.GetNamespace(), o.GetName()} }

func (k Key) String() string {
	if k.Namespace == "" {
		return k.GVK.Kind + " " + k.Name
	}
	return k.GVK.Kind + " " + k.Namespace + "/" + k.Name
}

// ByAge puts the oldest first. Names settle a tie, so that replicas agree.
func ByAge[T metav1.Object](a, b T) int {
	return cmp.Or(
		a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time),
		cmp.Compare(a.GetNamespace(), b.GetNamespace()),
		cmp.Compare(a.GetName(), b.GetName()))
}

// Replaced is the conflict that a write gets when the object under k has another UID.
func Replaced(k Key) error {
	return apierrors.NewConflict(k.GroupResource(), k.Name, fmt.Errorf("another %s has taken the name", k.GVK.Kind))
}

// Filter narrows a list or a watch. The zero value takes everything.
type Filter struct {
	Namespace string
	Name      string
	Node      string // for pods: spec.nodeName
	Labels    string // a label selector, as kubectl takes it
}

func (f Filter) Matcher() (func(Instance) bool, error) {
	selector, err := labels.Parse(f.Labels)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	return func(o Instance) bool {
		if pod, ok := o.(*corev1.Pod); ok && f.Node != "" && pod.Spec.NodeName != f.Node {
			return false
		}
		return (f.Namespace == "" || f.Namespace == o.GetNamespace()) &&
			(f.Name == "" || f.Name == o.GetName()) &&
			selector.Matches(labels.Set(o.GetLabels()))
	}, nil
}

// ListThenWatch tells a reflector not to ask for its list as a stream of watch events.
type ListThenWatch struct{ *cache.ListWatch }

func (ListThenWatch) IsWatchListSemanticsUnSupported() bool { return true }
