package tunnel

import "sync"

// chunkSize makes a chunk fill the allocator's 16 KiB size class.
const chunkSize = 16<<10 - 32

type chunk struct {
	next       *chunk
	start, end int32
	data       [chunkSize]byte
}

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// queue holds the bytes that a socket has not taken yet. An empty one holds no memory.
type queue struct {
	head, tail *chunk
	size       int
}

func (q *queue) push(p []byte) {
	q.size += len(p)
	for len(p) > 0 {
		if q.tail == nil || q.tail.end == chunkSize {
			c := chunks.Get().(*chunk)
			c.next, c.start, c.end = nil, 0, 0
			if q.tail == nil {
				q.head = c
			} else {
				q.tail.next = c
			}
			q.tail = c
		}
		n := copy(q.tail.data[q.tail.end:], p)
		q.tail.end += int32(n)
		p = p[n:]
	}
}

// peek appends the first chunks to pieces, up to most of them.
func (q *queue) peek(pieces [][]byte, most int) [][]byte {
	for c := q.head; c != nil && len(pieces) < most; c = c.next {
		pieces = append(pieces, c.data[c.start:c.end])
	}
	return pieces
}

func (q *queue) drop(n int) {
	q.size -= n
	for n > 0 {
		c := q.head
		step := min(n, int(c.end-c.start))
		c.start += int32(step)
		n -= step
		if c.start == c.end {
			q.head = c.next
			if q.head == nil {
				q.tail = nil
			}
			c.next = nil
			chunks.Put(c)
		}
	}
}

func (q *queue) bytes() []byte {
	all := make([]byte, 0, q.size)
	for c := q.head; c != nil; c = c.next {
		all = append(all, c.data[c.start:c.end]...)
	}
	return all
}
