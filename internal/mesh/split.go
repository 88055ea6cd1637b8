package mesh

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Most of a workload's message repeats what its replicas' or its neighbours' have said. So the encoded message is
// split by field into three shorter ones, and a shared part is decoded only the first time that it is seen.

// share says which record a field of the message goes to.
type share uint8

const (
	ownShare share = iota
	profileShare
	placementShare
)

// shares is indexed by field number. It names the only fields that decodeProfile and decodePlacement see.
var shares = func() (byNumber [64]share) {
	fields := (*workload.Workload)(nil).ProtoReflect().Descriptor().Fields()
	for s, names := range map[share][]protoreflect.Name{
		profileShare: {
			"namespace", "service_account", "trust_domain", "workload_name", "workload_type", "canonical_name", "canonical_revision",
			"capacity", "network_mode", "native_tunnel", "waypoint", "application_tunnel", "services", "authorization_policies", "extensions",
		},
		placementShare: {"network", "cluster_id", "node", "locality", "network_gateway"},
	} {
		for _, name := range names {
			byNumber[fields.ByName(name).Number()] = s
		}
	}
	return byNumber
}()

// splitWorkload is an encoded workload message for each share.
type splitWorkload [3][]byte

// fill reuses the buffers of the last call.
func (s *splitWorkload) fill(wire []byte) error {
	for i := range s {
		s[i] = s[i][:0]
	}
	for len(wire) > 0 {
		number, _, size := protowire.ConsumeField(wire)
		if size < 0 {
			return protowire.ParseError(size)
		}
		to := ownShare
		if int(number) < len(shares) {
			to = shares[number]
		}
		s[to], wire = append(s[to], wire[:size]...), wire[size:]
	}
	return nil
}

// soleWorkload returns the workload in an encoded address that holds nothing else.
func soleWorkload(address []byte) (wire []byte, ok bool) {
	const workloadField = 1
	number, kind, tagSize := protowire.ConsumeTag(address)
	if tagSize < 0 || number != workloadField || kind != protowire.BytesType {
		return nil, false
	}
	wire, size := protowire.ConsumeBytes(address[tagSize:])
	return wire, tagSize+size == len(address)
}
