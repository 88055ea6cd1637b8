package xdsclient

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

const resourcesField = 2

// rawResponse is a DeltaDiscoveryResponse still in the transport's buffers. istiod sends a whole mesh
// in one message, and decoding that at once would take several times its size.
type rawResponse struct {
	data mem.BufferSlice
}

// codec sends as usual, and receives rawResponses.
type codec struct{ encoding.CodecV2 }

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	v.(*rawResponse).data = data
	return nil
}

// decode passes each resource to visit, which must not keep it, and returns the other fields.
// It frees the buffers as it goes.
func (raw *rawResponse) decode(visit func(*discoveryv3.Resource, error)) (*discoveryv3.DeltaDiscoveryResponse, error) {
	r := raw.data.Reader()
	defer r.Close()
	raw.data.Free()

	var resources resourceReader
	var value, rest []byte
	for r.Remaining() > 0 {
		tag, err := binary.ReadUvarint(r)
		if err != nil {
			return nil, err
		}
		field, kind := protowire.DecodeTag(tag)
		size, err := valueSize(r, kind)
		if err != nil {
			return nil, fmt.Errorf("field %d: %w", field, err)
		}
		value = slices.Grow(value[:0], size)[:size]
		if _, err := io.ReadFull(r, value); err != nil {
			return nil, fmt.Errorf("field %d: %w", field, err)
		}
		switch {
		case kind != protowire.BytesType: // the response has no such field today
		case field == resourcesField:
			visit(resources.read(value))
		default:
			rest = protowire.AppendBytes(protowire.AppendVarint(rest, tag), value)
		}
	}
	resp := &discoveryv3.DeltaDiscoveryResponse{}
	return resp, proto.Unmarshal(rest, resp)
}

// valueSize returns how many bytes of a field are left to read.
func valueSize(r *mem.Reader, kind protowire.Type) (int, error) {
	switch kind {
	case protowire.Fixed32Type:
		return 4, nil
	case protowire.Fixed64Type:
		return 8, nil
	case protowire.VarintType:
		_, err := binary.ReadUvarint(r)
		return 0, err
	case protowire.BytesType:
		size, err := binary.ReadUvarint(r)
		if err == nil && size > uint64(r.Remaining()) {
			return 0, io.ErrUnexpectedEOF
		}
		return int(size), err
	}
	return 0, errors.New("unknown wire type")
}
