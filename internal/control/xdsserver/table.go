package xdsserver

import (
	"container/list"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"unicode/utf8"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// resource is one version of a resource, or the record of its removal. It does not change once it is in a table.
type resource struct {
	name string
	// version is a hash of the content, so every replica gives the same one.
	version string
	// wire is a response that holds only this resource, or nil for a removal.
	// Protobuf messages merge when concatenated, so a push is a list of these.
	wire     mem.Buffer
	revision uint64
}

func newResource(c Change) (*resource, error) {
	if !utf8.ValidString(c.Name) {
		return nil, errors.New("the name is not UTF-8")
	}
	if c.Message == nil || !c.Message.ProtoReflect().IsValid() {
		return &resource{name: c.Name}, nil
	}
	body, err := proto.MarshalOptions{Deterministic: true}.Marshal(c.Message)
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(body)
	version := hex.EncodeToString(sum[:8])
	wire, err := proto.Marshal(&discoveryv3.DeltaDiscoveryResponse{Resources: []*discoveryv3.Resource{
		{Name: c.Name, Version: version, Resource: &anypb.Any{TypeUrl: c.Type.URL(), Value: body}},
	}})
	if err != nil {
		return nil, err
	}
	return &resource{name: c.Name, version: version, wire: mem.SliceBuffer(wire)}, nil
}

// table holds the resources of one type in the order of their last change,
// so finding what a proxy has missed costs the number of changes and not the size of the mesh.
type table struct {
	revision uint64
	byName   map[string]*list.Element
	live     list.List
	removed  list.List // kept until every stream has passed them
}

func newTable() *table {
	return &table{byName: map[string]*list.Element{}}
}

func (t *table) get(name string) *resource {
	if e := t.byName[name]; e != nil && e.Value.(*resource).wire != nil {
		return e.Value.(*resource)
	}
	return nil
}

func (t *table) listOf(r *resource) *list.List {
	if r.wire == nil {
		return &t.removed
	}
	return &t.live
}

// apply makes a new revision of the changes that are real, and reports whether there were any.
func (t *table) apply(changes map[string]*resource) bool {
	next := t.revision + 1
	for name, r := range changes {
		if old := t.get(name); old == nil && r.wire == nil || old != nil && old.version == r.version {
			continue
		}
		if e := t.byName[name]; e != nil {
			t.listOf(e.Value.(*resource)).Remove(e)
		}
		r.revision, t.revision = next, next
		t.byName[name] = t.listOf(r).PushBack(r)
	}
	return t.revision == next
}

func (t *table) forgetRemovals(upTo uint64) {
	for e := t.removed.Front(); e != nil && e.Value.(*resource).revision <= upTo; e = t.removed.Front() {
		delete(t.byName, t.removed.Remove(e).(*resource).name)
	}
}

// delta is what one proxy lacks of one table.
type delta struct {
	resources mem.BufferSlice
	removed   []string
	revision  uint64
}

func (t *table) since(revision uint64) *delta {
	d := &delta{revision: t.revision}
	for e := t.live.Back(); e != nil && e.Value.(*resource).revision > revision; e = e.Prev() {
		d.resources = append(d.resources, e.Value.(*resource).wire)
	}
	for e := t.removed.Back(); e != nil && e.Value.(*resource).revision > revision; e = e.Prev() {
		d.removed = append(d.removed, e.Value.(*resource).name)
	}
	return d
}

// against compares the table with the versions that a new stream says it holds.
func (t *table) against(held map[string]string) *delta {
	d := &delta{revision: t.revision, resources: make(mem.BufferSlice, 0, max(t.live.Len()-len(held), 0))}
	for e := t.live.Front(); e != nil; e = e.Next() {
		if r := e.Value.(*resource); held[r.name] != r.version {
			d.resources = append(d.resources, r.wire)
		}
	}
	for name := range held {
		if t.get(name) == nil {
			d.removed = append(d.removed, name)
		}
	}
	return d
}
