package dns

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

// receive takes one datagram.
func (s *socket) receive() error {
	n, from, err := unix.Recvfrom(s.fd, s.server.buffer, unix.MSG_DONTWAIT)
	if err != nil {
		return err
	}
	q, ok := parseQuery(bytes.Clone(s.server.buffer[:n]), false)
	if !ok {
		return nil
	}
	// A reply that cannot be sent is a lost datagram, and the client asks again.
	send := func(reply []byte) { _ = unix.Sendto(s.fd, reply, unix.MSG_DONTWAIT, from) }

	var reply []byte
	var unanswered forwardedQuery
	synced := s.server.synced()
	if synced {
		reply, unanswered = s.answer(q)
		if reply != nil {
			send(reply)
			return nil
		}
	}
	started := s.spawn(&s.waiting, maxWaitingQueries, func() {
		if !synced {
			s.awaitSync(q)
			reply, unanswered = s.answer(q)
		}
		if reply == nil {
			reply = s.forward(unanswered, fromSockaddr(from))
		}
		// While the pod moves to another proxy, silence gets a retry and a failure does not.
		if s.ctx.Err() == nil {
			send(reply)
		}
	})
	if !started {
		send(q.failure())
	}
	return nil
}

func (s *socket) forward(q forwardedQuery, client netip.AddrPort) (reply []byte) {
	err := errNoServer
	servers := s.upstreams(q.query, client, s.local)
	var server netip.AddrPort
	for _, server = range servers {
		reply, err = s.exchange(server, q.wire, q.timeout()/time.Duration(len(servers)))
		if err == nil {
			break
		}
	}
	s.forwarded(q, err)
	return s.conclude(q, server, reply)
}

var datagrams = sync.Pool{New: func() any { return new([dns.MaxMsgSize]byte) }}

// exchange sends one datagram from a new socket, and so from a random port.
func (a *Attachment) exchange(server netip.AddrPort, wire []byte, timeout time.Duration) (reply []byte, err error) {
	conn, err := a.dial(unix.SOCK_DGRAM, server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(a.ctx, func() { conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, err
	}
	if _, err := conn.Write(wire); err != nil {
		return nil, err
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	// The buffer is borrowed only while there is something to read, so a
	// silent server costs no memory.
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		buffer := datagrams.Get().(*[dns.MaxMsgSize]byte)
		defer datagrams.Put(buffer)
		for {
			n, err := unix.Read(int(fd), buffer[:])
			switch {
			case errors.Is(err, unix.EAGAIN):
				return false
			case err != nil:
				readErr = err
				return true
			case n >= headerSize && bytes.Equal(buffer[:2], wire[:2]):
				reply = bytes.Clone(buffer[:n])
				return true
			}
		}
	})
	return reply, errors.Join(err, readErr)
}

func fromSockaddr(address unix.Sockaddr) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	}
	return netip.AddrPort{}
}
