package xdsclient

import (
	"unicode/utf8"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// The numbers of the fields that control and istiod set in a Resource, and of those of its Any.
const (
	versionField, bodyField, nameField = 1, 2, 3
	typeURLField, valueField           = 1, 2
)

// resourceReader decodes one Resource after another into the same memory.
type resourceReader struct {
	resource discoveryv3.Resource
	body     anypb.Any
}

// read returns a Resource that points into wire, and lasts until the next call.
func (r *resourceReader) read(wire []byte) (*discoveryv3.Resource, error) {
	outer, plain := plainFields(wire, nameField)
	inner, plainBody := plainFields(outer[bodyField], valueField)
	name, version, typeURL := outer[nameField], outer[versionField], inner[typeURLField]
	if !plain || !plainBody || outer[bodyField] == nil || !utf8.Valid(name) || !utf8.Valid(version) || !utf8.Valid(typeURL) {
		var unusual discoveryv3.Resource
		return &unusual, proto.Unmarshal(wire, &unusual)
	}
	if r.body.TypeUrl != string(typeURL) {
		r.body.TypeUrl = string(typeURL)
	}
	r.body.Value = inner[valueField]
	r.resource.Name, r.resource.Version, r.resource.Resource = string(name), string(version), &r.body
	return &r.resource, nil
}

// plainFields returns a message's fields by number, if each has a length, comes once, and is numbered up to last.
func plainFields(wire []byte, last protowire.Number) (fields [nameField + 1][]byte, ok bool) {
	for len(wire) > 0 {
		number, kind, tagSize := protowire.ConsumeTag(wire)
		if tagSize < 0 || kind != protowire.BytesType || number > last || fields[number] != nil {
			return fields, false
		}
		value, size := protowire.ConsumeBytes(wire[tagSize:])
		if size < 0 {
			return fields, false
		}
		fields[number], wire = value, wire[tagSize+size:]
	}
	return fields, true
}
