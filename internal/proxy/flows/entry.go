package flows

import (
	"net/netip"
	"sync/atomic"
	"time"
	"unique"

	"github.com/ambientd/ambientd/internal/mesh/flow"
)

// key is a flow.Key in 64 bytes. Flows share the text of their ends, and all that is left without the ends and the port.
type key struct {
	source, destination unique.Handle[flow.End]
	rest                unique.Handle[flow.Key]
	route
}

// route is what stays the same for as long as a connection lasts.
type route struct {
	from, to [16]byte
	port     uint16
}

func pack(k *flow.Key) key {
	rest, source, destination := *k, k.Source, k.Destination
	rest.Source, rest.Destination, rest.Port = flow.End{}, flow.End{}, 0
	source.Address, destination.Address = netip.Addr{}, netip.Addr{}
	return key{unique.Make(source), unique.Make(destination), unique.Make(rest), route{k.Source.Address.As16(), k.Destination.Address.As16(), k.Port}}
}

func unpackAddress(raw [16]byte) netip.Addr {
	if raw == [16]byte{} {
		return netip.Addr{}
	}
	return netip.AddrFrom16(raw).Unmap()
}

// Entry is one flow. It is nil where the table keeps none.
type Entry struct {
	key                   key
	queue                 *queue
	older, newer          *Entry
	connections, up, down atomic.Uint64
	open, first, last     atomic.Int64
}

// Key describes the flow.
func (e *Entry) Key() flow.Key {
	k := e.key.rest.Value()
	k.Source, k.Destination, k.Port = e.key.source.Value(), e.key.destination.Value(), e.key.port
	k.Source.Address, k.Destination.Address = unpackAddress(e.key.from), unpackAddress(e.key.to)
	return k
}

// AddBytes counts bytes from the client, and to it.
func (e *Entry) AddBytes(up, down int) {
	if e != nil && up > 0 {
		e.up.Add(uint64(up))
	}
	if e != nil && down > 0 {
		e.down.Add(uint64(down))
	}
}

func (e *Entry) counts(now time.Time) flow.Counts {
	c := flow.Counts{
		Connections: e.connections.Load(), Open: e.open.Load(), BytesUp: e.up.Load(), BytesDown: e.down.Load(),
		First: time.Unix(0, e.first.Load()).UTC(), Last: time.Unix(0, e.last.Load()).UTC(),
	}
	if c.Open > 0 {
		c.Last = now.UTC()
	}
	return c
}

// queue orders flows by when they were last open. container/list would cost each of them another 48 bytes.
type queue struct {
	owner          *namespace
	oldest, newest *Entry
	length         int
}

func (q *queue) pushNewest(e *Entry) { q.link(q.newest, e, nil) }
func (q *queue) pushOldest(e *Entry) { q.link(nil, e, q.oldest) }

func (q *queue) link(older, e, newer *Entry) {
	q.join(older, e)
	q.join(e, newer)
	q.length++
}

// remove does nothing to an entry that is not in the queue.
func (q *queue) remove(e *Entry) {
	if e.older != nil || q.oldest == e {
		q.join(e.older, e.newer)
		e.older, e.newer = nil, nil
		q.length--
	}
}

// join makes two entries neighbours. Nil stands for an end of the queue.
func (q *queue) join(older, newer *Entry) {
	if older != nil {
		older.newer = newer
	} else {
		q.oldest = newer
	}
	if newer != nil {
		newer.older = older
	} else {
		q.newest = older
	}
}
