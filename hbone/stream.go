package hbone

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// Stream is one connection in a tunnel. An error caused by the peer's reset
// matches syscall.ECONNRESET.
type Stream struct {
	// conn is one end of a socket pair, and the event loop carries the other.
	conn   *net.UnixConn
	engine *engine
	inner  *tunnel.Stream
	under  *secured
	header http.Header
	err    atomic.Pointer[error]
}

var _ net.Conn = (*Stream)(nil)

// newStream returns a stream, and the descriptor to attach inner to.
func (e *engine) newStream(inner *tunnel.Stream, under *secured, header http.Header) (*Stream, int, error) {
	pair, err := tunnel.SocketPair()
	if err != nil {
		return nil, 0, err
	}
	conn, err := rawfd.UnixConn(pair[0])
	if err != nil {
		unix.Close(pair[1])
		return nil, 0, err
	}
	s := &Stream{conn: conn, engine: e, inner: inner, under: under, header: header}
	e.streams[s] = struct{}{}
	return s, pair[1], nil
}

// streamObserver keeps tunnel.Observer's methods out of Stream's API.
type streamObserver struct{ s *Stream }

func (streamObserver) Carried(int, int) {}

func (o streamObserver) Closed(err error) {
	if err != nil {
		o.s.err.Store(&err)
	}
	delete(o.s.engine.streams, o.s)
	o.s.engine.checkEmpty()
}

// explain replaces what the socket pair reports with why the stream ended.
func (s *Stream) explain(op string, err error) error {
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed) {
		return err
	}
	s.engine.Call(func() {}) // the loop closes its end just before it tells the observer
	if cause := s.err.Load(); cause != nil {
		return &net.OpError{Op: op, Net: "hbone", Source: s.LocalAddr(), Addr: s.RemoteAddr(), Err: *cause}
	}
	return err
}

// Read returns io.EOF only once the peer has ended its direction in good order.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.conn.Read(p)
	return n, s.explain("read", err)
}

// Write blocks while the peer is not reading.
func (s *Stream) Write(p []byte) (int, error) {
	n, err := s.conn.Write(p)
	return n, s.explain("write", err)
}

// CloseWrite ends our direction. The peer's goes on.
func (s *Stream) CloseWrite() error { return s.conn.CloseWrite() }

// Close ends our direction after what was written. As in TCP, data from the
// peer that is left unread, or that comes later, resets the stream.
func (s *Stream) Close() error { return s.conn.Close() }

// Reset closes the stream so that the peer sees an error.
func (s *Stream) Reset() error {
	s.engine.Call(func() { s.inner.Abort(net.ErrClosed) })
	return s.conn.Close()
}

// Header returns what the peer sent with its request or its response.
func (s *Stream) Header() http.Header { return s.header }

// ConnectionState describes the tunnel's TLS, with the peer's certificates.
func (s *Stream) ConnectionState() tls.ConnectionState { return s.under.state }

// LocalAddr returns the tunnel's local address.
func (s *Stream) LocalAddr() net.Addr { return s.under.local }

// RemoteAddr returns the tunnel's remote address.
func (s *Stream) RemoteAddr() net.Addr { return s.under.remote }

// SetDeadline implements net.Conn.
func (s *Stream) SetDeadline(t time.Time) error { return s.conn.SetDeadline(t) }

// SetReadDeadline implements net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error { return s.conn.SetReadDeadline(t) }

// SetWriteDeadline implements net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.conn.SetWriteDeadline(t) }
