package dns

import (
	"context"
	"encoding/binary"
	"io"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// tcpIdleTimeout closes a connection on which neither side sends a whole message.
const tcpIdleTimeout = 15 * time.Second

// stream is one TCP connection from a pod. Its forwarded queries share one
// connection to the server, so pipelining and zone transfers work as they
// would without the proxy.
type stream struct {
	*Attachment
	conn          *os.File
	client, local netip.AddrPort

	upstream        *os.File
	upstreamAddress netip.AddrPort
	relayed         sync.WaitGroup

	mu      sync.Mutex
	pending map[uint16]forwardedQuery // by ID
}

func (s *socket) accept() error {
	fd, client, errno := sock.Accept(s.fd)
	if errno != 0 {
		return errno
	}
	started := s.spawn(&s.tcpClients, maxTCPClients, func() {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // It only saves time.
		st := &stream{
			Attachment: s.Attachment, client: client, local: sock.LocalAddress(fd),
			conn: os.NewFile(uintptr(fd), "DNS client"), pending: map[uint16]forwardedQuery{},
		}
		st.serve()
	})
	if !started {
		unix.Close(fd)
	}
	return nil
}

func (s *stream) serve() {
	defer s.conn.Close()
	defer context.AfterFunc(s.ctx, func() { s.conn.Close() })()
	for {
		s.keepOpen()
		wire, err := readMessage(s.conn)
		q, ok := parseQuery(wire, true)
		if err != nil || !ok {
			break
		}
		s.keepOpen() // The answer may take some of that time.
		s.awaitSync(q)
		reply, unanswered := s.answer(q)
		if reply == nil {
			reply = s.forward(unanswered)
		}
		if reply != nil && writeMessage(s.conn, reply) != nil {
			break
		}
	}
	if s.upstream != nil {
		// A client may stop sending and still expect its answers.
		defer context.AfterFunc(s.ctx, func() { s.upstream.Close() })()
		_ = rawfd.Use(s.upstream, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
		s.relayed.Wait()
	}
}

// keepOpen can fail only on a closed connection, which the next read reports.
func (s *stream) keepOpen() { _ = s.conn.SetDeadline(time.Now().Add(tcpIdleTimeout)) }

// forward returns a reply only if the query could not be sent.
func (s *stream) forward(q forwardedQuery) []byte {
	id := q.id()
	s.mu.Lock()
	if len(s.pending) < maxWaitingQueries {
		s.pending[id] = q
	}
	s.mu.Unlock()

	var err error
	if s.upstream == nil {
		err = s.connect(q)
	} else {
		_ = s.upstream.SetReadDeadline(time.Now().Add(tcpIdleTimeout))
		err = s.send(s.upstream, q.wire, time.Now().Add(upstreamTimeout))
	}
	if err != nil {
		return s.finish(id, nil, err)
	}
	if q.mesh.deferred {
		time.AfterFunc(deferredTimeout-time.Since(q.start), func() { s.giveUp(id, os.ErrDeadlineExceeded) })
	}
	return nil
}

// giveUp sends the mesh's answer to a query whose server has given none.
func (s *stream) giveUp(id uint16, err error) {
	s.mu.Lock()
	deferred := s.pending[id].mesh.deferred
	s.mu.Unlock()
	if !deferred {
		return
	}
	if reply := s.finish(id, nil, err); reply != nil {
		_ = writeMessage(s.conn, reply) // The client's next read shows a failure.
	}
}

// connect starts to relay from the first server that takes the query.
func (s *stream) connect(q forwardedQuery) error {
	err := errNoServer
	for _, server := range s.upstreams(q.query, s.client, s.local) {
		var conn *os.File
		if conn, err = s.open(server, q); err == nil {
			s.mu.Lock()
			s.upstream, s.upstreamAddress = conn, server
			s.mu.Unlock()
			s.relayed.Go(s.relay)
			return nil
		}
	}
	return err
}

// open sends the first query, which is also how the refusal of a plain dial shows.
func (s *stream) open(server netip.AddrPort, q forwardedQuery) (conn *os.File, err error) {
	deadline := time.Now().Add(q.timeout())
	if s.pod.Tunnel != nil {
		ctx, cancel := context.WithDeadline(s.ctx, deadline)
		defer cancel()
		conn, err = s.pod.Tunnel(ctx, s.client, server)
	}
	if conn == nil && err == nil {
		conn, err = s.dial(unix.SOCK_STREAM, server)
	}
	if err != nil {
		return nil, err
	}
	if err := s.send(conn, q.wire, deadline); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (s *stream) send(conn *os.File, wire []byte, deadline time.Time) error {
	defer context.AfterFunc(s.ctx, func() { conn.Close() })()
	if err := conn.SetWriteDeadline(deadline); err != nil {
		return err
	}
	return writeMessage(conn, wire)
}

// relay passes the server's messages on, and then its close.
func (s *stream) relay() {
	defer s.conn.Close()
	defer s.upstream.Close()
	var err error
	for err == nil {
		_ = s.upstream.SetReadDeadline(time.Now().Add(tcpIdleTimeout))
		var wire []byte
		wire, err = readMessage(s.upstream)
		if err == nil && len(wire) >= headerSize {
			wire = s.finish(binary.BigEndian.Uint16(wire), wire, nil)
			s.keepOpen()
			err = writeMessage(s.conn, wire)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, q := range s.pending {
		delete(s.pending, id)
		s.forwarded(q, err)
		if q.mesh.deferred {
			_ = writeMessage(s.conn, q.mesh.reply)
		}
	}
}

// finish records the outcome of a query, and returns what the pod gets. A reply to no pending query stays as it is.
func (s *stream) finish(id uint16, reply []byte, err error) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	q, ok := s.pending[id]
	if !ok {
		return reply
	}
	delete(s.pending, id)
	s.forwarded(q, err)
	return s.conclude(q, s.upstreamAddress, reply)
}

func readMessage(r io.Reader) ([]byte, error) {
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	wire := make([]byte, binary.BigEndian.Uint16(length[:]))
	_, err := io.ReadFull(r, wire)
	return wire, err
}

// writeMessage makes one Write, which an os.File does not interleave with another.
func writeMessage(w io.Writer, wire []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint16(make([]byte, 0, 2+len(wire)), uint16(len(wire))), wire...))
	return err
}
