package harness

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"
)

// Addr returns IPv4:port of a pod, or of "node/NAME".
func (m *Mesh) Addr(target string, port uint16) string {
	m.t.Helper()
	return netip.AddrPortFrom(m.IP(target, 4), port).String()
}

// Addr6 returns [IPv6]:port of a pod, or of "node/NAME".
func (m *Mesh) Addr6(target string, port uint16) string {
	m.t.Helper()
	return netip.AddrPortFrom(m.IP(target, 6), port).String()
}

// IP returns the address of a pod, or of "node/NAME", for IP version 4 or 6.
func (m *Mesh) IP(target string, version int) netip.Addr {
	m.t.Helper()
	var ips []netip.Addr
	if node, ok := strings.CutPrefix(target, "node/"); ok {
		ips = m.Node(node).IPs
	} else {
		ips = m.Pod(target).IPs
	}
	for _, ip := range ips {
		if ip.Is4() == (version == 4) {
			return ip
		}
	}
	m.t.Fatalf("%s has no IPv%d address", target, version)
	return netip.Addr{}
}

// TryDial opens a TCP connection from inside a target. The caller closes it.
func (m *Mesh) TryDial(from, address string) (*net.TCPConn, error) {
	ctx, cancel := context.WithTimeout(m.t.Context(), Patience)
	defer cancel()
	conn, err := m.Sandbox.Dial(ctx, from, "tcp", address)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// Dial opens a TCP connection from inside a target, which closes with the test.
func (m *Mesh) Dial(from, address string) *net.TCPConn {
	m.t.Helper()
	conn, err := m.TryDial(from, address)
	m.must(err)
	m.t.Cleanup(func() { conn.Close() })
	return conn
}

// Listen listens on a TCP port of all a target's addresses until the test ends.
func (m *Mesh) Listen(target string, port uint16) *net.TCPListener {
	m.t.Helper()
	listener, err := m.Sandbox.Listen(m.t.Context(), target, "tcp", fmt.Sprintf(":%d", port))
	m.must(err)
	m.t.Cleanup(func() { listener.Close() })
	return listener.(*net.TCPListener)
}

// Server is a TCP server inside a target.
type Server struct {
	mu      sync.Mutex
	clients []netip.AddrPort
}

// Clients returns the source of every connection that was accepted, in order.
func (s *Server) Clients() []netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]netip.AddrPort(nil), s.clients...)
}

// Serve calls handle for each connection to a port, and then closes the connection.
func (m *Mesh) Serve(target string, port uint16, handle func(*net.TCPConn)) *Server {
	m.t.Helper()
	listener, server := m.Listen(target, port), new(Server)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			client := conn.RemoteAddr().(*net.TCPAddr).AddrPort()
			server.mu.Lock()
			server.clients = append(server.clients, netip.AddrPortFrom(client.Addr().Unmap(), client.Port()))
			server.mu.Unlock()
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(m.t.Context(), func() { conn.Close() })()
				handle(conn)
			})
		}
	})
	m.t.Cleanup(func() { listener.Close(); running.Wait() })
	return server
}

// Echo serves a port by sending back whatever arrives.
func (m *Mesh) Echo(target string, port uint16) *Server {
	m.t.Helper()
	return m.Serve(target, port, func(conn *net.TCPConn) {
		// The wrappers rule out splice, whose pipes cost two descriptors a connection.
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
	})
}

// Ping makes one connection to an [Mesh.Echo] server and checks a short exchange.
func (m *Mesh) Ping(from, address string) error {
	conn, err := m.TryDial(from, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	return Exchange(conn, 0, 64)
}

// Exchange sends size bytes, which follow from seed, to an [Mesh.Echo] server
// while it reads them back, and compares the checksums. It leaves conn open and
// ready for another exchange.
func Exchange(conn net.Conn, seed uint64, size int64) error {
	table := crc32.MakeTable(crc32.Castagnoli)
	sent, received := crc32.New(table), crc32.New(table)
	defer conn.SetDeadline(time.Time{}) //nolint:errcheck // A closed connection has no deadline to clear.

	wrote := make(chan error, 1)
	go func() {
		_, err := io.CopyN(io.MultiWriter(sent, patient{conn}), Stream(seed), size)
		wrote <- err
	}()
	n, readErr := io.CopyN(received, patient{conn}, size)
	if readErr != nil {
		// The writer may be blocked for good.
		conn.Close()
		readErr = fmt.Errorf("after %d of %d bytes: %w", n, size, readErr)
	}
	if err := errors.Join(readErr, <-wrote); err != nil {
		return err
	}
	if sent.Sum32() != received.Sum32() {
		return fmt.Errorf("sent %d bytes with checksum %08x, and received %08x", size, sent.Sum32(), received.Sum32())
	}
	return nil
}

// patient gives up on a connection only when it has made no progress for long.
type patient struct{ conn net.Conn }

func (p patient) Read(b []byte) (int, error) {
	_ = p.conn.SetDeadline(time.Now().Add(Patience))
	return p.conn.Read(b)
}

func (p patient) Write(b []byte) (int, error) {
	_ = p.conn.SetDeadline(time.Now().Add(Patience))
	return p.conn.Write(b)
}

// Stream returns an endless series of bytes that follows from seed.
func Stream(seed uint64) io.Reader {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	return &stream{source: rand.NewChaCha8(key)}
}

// stream makes its bytes a block at a time and then repeats the block with a new
// number at its start, since generating each byte is slow under the race detector.
type stream struct {
	source *rand.ChaCha8
	block  [4093]byte
	offset int64
}

func (s *stream) Read(b []byte) (int, error) {
	size := int64(len(s.block))
	for n := 0; n < len(b); {
		if s.offset == 0 {
			_, _ = s.source.Read(s.block[:])
		} else if s.offset%size == 0 {
			binary.LittleEndian.PutUint64(s.block[:], s.source.Uint64())
		}
		copied := copy(b[n:], s.block[s.offset%size:])
		n += copied
		s.offset += int64(copied)
	}
	return len(b), nil
}
