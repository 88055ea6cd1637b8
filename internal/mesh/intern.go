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
	scratch []byte
}

type counted[T any] struct {
	record *T
	users  int
}

func newInterner[T any](decode func(*workload.Workload, digest) (*T, error)) interner[T] {
	return interner[T]{decode: decode, records: map[digest]counted[T]{}}
}

func (in *interner[T]) acquire(fields *workload.Workload) (*T, error) {
	var err error
	in.scratch, err = proto.MarshalOptions{Deterministic: true}.MarshalAppend(in.scratch[:0], fields)
	if err != nil {
		return nil, fmt.Errorf("encoding the workload: %w", err)
	}
	full := sha256.Sum256(in.scratch)
	sum := digest(full[:])
	entry, ok := in.records[sum]
	if !ok {
		if entry.record, err = in.decode(fields, sum); err != nil {
			return nil, err
		}
	}
	entry.users++
	in.records[sum] = entry
	return entry.record, nil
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
