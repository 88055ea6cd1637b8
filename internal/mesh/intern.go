package mesh

import (
	"crypto/sha256"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// digest identifies a shared record by its content. The hash is cryptographic
// because a collision would give one workload another's identity.
type digest [20]byte

// interner shares equal records between workloads, and forgets a record with
// its last user. Only the store's writer touches it.
type interner[T any] struct {
	decode  func(*workload.Workload, digest) (*T, error)
	records map[digest]counted[T]
}

type counted[T any] struct {
	record *T
	users  int
}

func newInterner[T any](decode func(*workload.Workload, digest) (*T, error)) interner[T] {
	return interner[T]{decode: decode, records: map[digest]counted[T]{}}
}

func digestOf(wire []byte) digest {
	full := sha256.Sum256(wire)
	return digest(full[:])
}

// acquire takes an encoded workload message. A record is filed under the digest of its
// deterministic encoding, so one that arrives in that form is found without being decoded.
func (in *interner[T]) acquire(wire []byte) (*T, error) {
	sum := digestOf(wire)
	entry, ok := in.records[sum]
	if !ok {
		var m workload.Workload
		err := proto.Unmarshal(wire, &m)
		if err == nil {
			wire, err = encode(&m)
		}
		if err != nil {
			return nil, err
		}
		sum = digestOf(wire)
		if entry, ok = in.records[sum]; !ok {
			if entry.record, err = in.decode(&m, sum); err != nil {
				return nil, err
			}
		}
	}
	entry.users++
	in.records[sum] = entry
	return entry.record, nil
}

func encode(m *workload.Workload) ([]byte, error) {
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		return nil, fmt.Errorf("encoding the workload: %w", err)
	}
	return wire, nil
}

func (in *interner[T]) release(sum digest) {
	entry := in.records[sum]
	entry.users--
	if entry.users == 0 {
		delete(in.records, sum)
	} else {
		in.records[sum] = entry
	}
}
