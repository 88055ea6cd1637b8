package xdsserver

import (
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// response is a DeltaDiscoveryResponse whose resources are already marshalled.
type response struct {
	resources mem.BufferSlice
	rest      *discoveryv3.DeltaDiscoveryResponse
}

// codec hands those bytes to the transport without a copy, so a thousand proxies share one.
type codec struct {
	encoding.CodecV2
}

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	r, ok := v.(*response)
	if !ok {
		return c.CodecV2.Marshal(v)
	}
	rest, err := proto.Marshal(r.rest)
	if err != nil {
		return nil, err
	}
	return append(mem.BufferSlice{mem.SliceBuffer(rest)}, r.resources...), nil
}
