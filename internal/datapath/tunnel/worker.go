package tunnel

import (
	"bytes"
	"context"
	"fmt"
	"runtime"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
)

const (
	// batchRecords is how many full records one read or write moves. Half as
	// many cost about 5% more CPU for each byte.
	batchRecords = 32
	batchSize    = batchRecords*tlsrecord.MaxSealed + tlsrecord.UpdateSize
	// maxPieces is the most buffers in one vectored read or write.
	maxPieces = 64
)

// Worker is an event loop with the buffers that its connections share.
type Worker struct {
	*loop.Loop
	// Balance is optional. Set it before Run.
	Balance Balancer

	effort  Effort
	pipe    pipe
	in      []byte
	out     outbox
	inbound struct { // payloads that wait for one write to stream's socket
		stream *Stream
		pieces [][]byte
	}
	pieces  [][]byte
	vectors [maxPieces]unix.Iovec

	frame   bytes.Reader
	framer  *http2.Framer
	decoder *hpack.Decoder // has no table, so every tunnel can use it
	fields  fieldList
	block   []byte
}

// NewWorker returns a worker that serves nothing until Run is called.
func NewWorker() (*Worker, error) {
	// On the heap, these would entitle the collector to as much garbage again.
	const inSize = batchSize + tlsrecord.MaxRecord
	buffers, err := unix.Mmap(-1, 0, inSize+batchSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("allocating a worker's buffers: %w", err)
	}
	w := &Worker{in: buffers[:inSize:inSize], out: outbox{buf: buffers[inSize:inSize], record: noRecord}}
	runtime.AddCleanup(w, func(b []byte) { _ = unix.Munmap(b) }, buffers)
	if w.Loop, err = loop.New(); err != nil {
		return nil, err
	}
	w.framer = http2.NewFramer(&w.out, &w.frame)
	w.framer.AllowIllegalReads = true // the order of frames is each tunnel's own state
	w.decoder = hpack.NewDecoder(0, w.fields.add)
	w.BeforeWait, w.AfterPeriod = w.out.flush, w.endPeriod
	return w, nil
}

// Run serves until ctx ends.
func (w *Worker) Run(ctx context.Context) error {
	defer w.pipe.close()
	return w.Loop.Run(ctx)
}

// Observer follows one connection from the time it carries data.
type Observer interface {
	// Carried counts bytes read from the local socket, and bytes for it.
	Carried(read, written int)
	// Closed is the last call. err is nil if both directions ended cleanly.
	Closed(err error)
}
