// Package crd holds the Go forms of the custom resources that the mesh reads:
// Istio's, and the part of the Gateway API that describes waypoints.
package crd

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	networking "istio.io/api/networking/v1alpha3"
	security "istio.io/api/security/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Istio's kinds.
type (
	ServiceEntry        = Istio[*networking.ServiceEntry]
	WorkloadEntry       = Istio[*networking.WorkloadEntry]
	WorkloadGroup       = Istio[*networking.WorkloadGroup]
	AuthorizationPolicy = Istio[*security.AuthorizationPolicy]
	PeerAuthentication  = Istio[*security.PeerAuthentication]
)

// Istio is an object whose spec is one of Istio's protobuf messages.
type Istio[S proto.Message] struct {
	metav1.TypeMeta
	metav1.ObjectMeta
	Spec   S
	Status Status

	// SpecError tells why Spec holds only a part of what was written. Decoding
	// does not fail for it, since one bad object would then fail the list that
	// holds it and hide all the good ones.
	SpecError error
	// Unread names the top-level fields of the spec that are missing from Spec, whole or in part.
	Unread []string
}

// Status is the part of an Istio object's status that the mesh reads and writes.
type Status struct {
	Conditions []Condition   `json:"conditions,omitempty"`
	Addresses  []HostAddress `json:"addresses,omitempty"`
}

// Condition is one entry of status.conditions.
type Condition struct {
	Type               string      `json:"type"`
	Status             string      `json:"status"`
	Reason             string      `json:"reason,omitempty"`
	Message            string      `json:"message,omitempty"`
	LastProbeTime      metav1.Time `json:"lastProbeTime,omitzero"`
	LastTransitionTime metav1.Time `json:"lastTransitionTime,omitzero"`
	// ObservedGeneration is a json.Number because istiod writes it in quotes.
	ObservedGeneration json.Number `json:"observedGeneration,omitempty"`
}

// HostAddress is an address allocated to one host of a ServiceEntry.
type HostAddress struct {
	Host  string `json:"host,omitempty"`
	Value string `json:"value"`
}

type istioJSON struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Spec            json.RawMessage   `json:"spec,omitempty"`
	Status          json.RawMessage   `json:"status,omitempty"`
}

// decoderPosition is where in the JSON form a fault lies, which no user has seen.
var decoderPosition = regexp.MustCompile(`^proto:.\(line \d+:\d+\): `)

// UnmarshalJSON implements json.Unmarshaler. Spec is never nil afterwards.
func (o *Istio[S]) UnmarshalJSON(data []byte) error {
	var raw istioJSON
	if err := json.Unmarshal(data, &raw); err != nil {
		return err
	}
	*o = Istio[S]{TypeMeta: raw.TypeMeta, ObjectMeta: raw.Metadata}
	o.Spec = o.Spec.ProtoReflect().Type().New().Interface().(S)
	if len(raw.Spec) > 0 && string(raw.Spec) != "null" {
		if err := protojson.Unmarshal(raw.Spec, o.Spec); err != nil {
			o.SpecError = errors.New(decoderPosition.ReplaceAllString(err.Error(), ""))
			o.salvage(raw.Spec)
		}
	}
	// Other controllers write here too. What cannot be read counts as absent.
	if json.Unmarshal(raw.Status, &o.Status) != nil {
		o.Status = Status{}
	}
	return nil
}

// salvage keeps each top-level field that can be read, so that a policy with
// one bad rule still has its selector and its action.
func (o *Istio[S]) salvage(spec json.RawMessage) {
	proto.Reset(o.Spec)
	var fields map[string]json.RawMessage
	if json.Unmarshal(spec, &fields) != nil {
		o.Unread = []string{"spec"}
		return
	}
	for name, value := range fields {
		one, _ := json.Marshal(map[string]json.RawMessage{name: value})
		part := o.Spec.ProtoReflect().New().Interface()
		if protojson.Unmarshal(one, part) != nil {
			o.Unread = append(o.Unread, name)
		}
		if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(one, part) == nil {
			proto.Merge(o.Spec, part)
		}
	}
	slices.Sort(o.Unread)
}

// MarshalJSON implements json.Marshaler.
func (o *Istio[S]) MarshalJSON() ([]byte, error) {
	spec, err := protojson.Marshal(o.Spec)
	if err != nil {
		return nil, err
	}
	status, err := json.Marshal(o.Status)
	if err != nil {
		return nil, err
	}
	return json.Marshal(istioJSON{TypeMeta: o.TypeMeta, Metadata: o.ObjectMeta, Spec: spec, Status: status})
}

// Conditions returns those of Status, to code that treats all of Istio's kinds alike.
func (o *Istio[S]) Conditions() []Condition { return o.Status.Conditions }

// Invalid returns SpecError.
func (o *Istio[S]) Invalid() error { return o.SpecError }

// DeepCopyObject implements runtime.Object.
func (o *Istio[S]) DeepCopyObject() runtime.Object {
	return &Istio[S]{
		TypeMeta:   o.TypeMeta,
		ObjectMeta: *o.DeepCopy(),
		Spec:       proto.CloneOf(o.Spec),
		Status:     Status{slices.Clone(o.Status.Conditions), slices.Clone(o.Status.Addresses)},
		SpecError:  o.SpecError,
		Unread:     slices.Clone(o.Unread),
	}
}

// List is a list of custom resources as the API server sends it.
type List[T runtime.Object] struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []T `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (l *List[T]) DeepCopyObject() runtime.Object {
	out := &List[T]{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for _, item := range l.Items {
		out.Items = append(out.Items, item.DeepCopyObject().(T))
	}
	return out
}
