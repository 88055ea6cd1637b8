package tlsrecord

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const patience = time.Minute

var ca = certificates.NewRoot("root")

func config() *tls.Config { return ca.Config("spiffe://test/ns/a/sa/a") }

// end is our record layer on a socket, as a blocking stream.
type end struct {
	*Conn
	socket        net.Conn
	unread, ready []byte
	// step is the most that one read takes from the socket, if not 0.
	step int
}

func (e *end) Read(p []byte) (int, error) {
	for len(e.ready) == 0 {
		data, size, err := e.Open(e.unread)
		if err != nil {
			return 0, err
		}
		e.ready, e.unread = data, e.unread[size:]
		if size > 0 {
			continue
		}
		buf := make([]byte, 1<<16)
		if e.step > 0 {
			buf = buf[:e.step]
		}
		n, err := e.socket.Read(buf)
		if err != nil {
			return 0, io.ErrUnexpectedEOF
		}
		e.unread = append(e.unread, buf[:n]...)
	}
	n := copy(p, e.ready)
	e.ready = e.ready[n:]
	return n, nil
}

func (e *end) Write(p []byte) (int, error) {
	buf, err := e.AppendUpdate(nil)
	if err != nil {
		return 0, err
	}
	for rest := p; len(rest) > 0; {
		n, start := min(len(rest), MaxPlaintext), len(buf)
		buf = e.Seal(append(append(buf, make([]byte, HeaderSize)...), rest[:n]...), start)
		rest = rest[n:]
	}
	_, err = e.socket.Write(buf)
	return len(p), err
}

// requestUpdate sends a KeyUpdate that asks for one in return.
func (e *end) requestUpdate(t *testing.T) {
	t.Helper()
	_, err := e.socket.Write(e.appendRecord(nil, typeHandshake, messageKeyUpdate, 0, 0, 1, 1))
	expect.NoError(t, err)
	expect.NoError(t, e.write.update(e.suite))
}

func start(t *testing.T, socket net.Conn, c *tls.Config, client bool) *end {
	t.Helper()
	t.Cleanup(func() { socket.Close() })
	expect.NoError(t, socket.SetDeadline(time.Now().Add(patience)))
	conn, _, err := handshake(t.Context(), socket, c, client)
	expect.NoError(t, err)
	return &end{Conn: conn, socket: socket}
}

func listen(t *testing.T) *net.TCPListener {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	expect.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	expect.NoError(t, l.SetDeadline(time.Now().Add(patience)))
	return l
}

func expectData(t *testing.T, r io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %.40q, %v; want %.40q", got, err, want)
	}
}

// pass sends a message of several records from w to r.
func pass(t *testing.T, w io.Writer, r io.Reader, word string) {
	t.Helper()
	message := bytes.Repeat([]byte(word), 40000/len(word))
	sent := make(chan error, 1)
	go func() { _, err := w.Write(message); sent <- err }()
	expectData(t, r, message)
	expect.NoError(t, <-sent)
}

func eachRole(t *testing.T, test func(t *testing.T, client bool)) {
	t.Run("as client", func(t *testing.T) { test(t, true) })
	t.Run("as server", func(t *testing.T) { test(t, false) })
}
