package tlsrecord

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// withStdlib connects our record layer to crypto/tls, which speaks first.
func withStdlib(t *testing.T, client bool) (*end, *tls.Conn) {
	t.Helper()
	l := listen(t)
	ours, err := net.Dial("tcp", l.Addr().String())
	expect.NoError(t, err)
	theirs, err := l.Accept()
	expect.NoError(t, err)
	t.Cleanup(func() { theirs.Close() })
	expect.NoError(t, theirs.SetDeadline(time.Now().Add(patience)))
	peer, c := tls.Client(theirs, config()), config()
	if client {
		// With a session cache we ask for tickets, which must then be skipped.
		peer, c.ClientSessionCache = tls.Server(theirs, config()), tls.NewLRUClientSessionCache(1)
	}
	go func() { _, _ = io.WriteString(peer, "first") }()
	e := start(t, ours, c, client)
	expectData(t, e, []byte("first"))
	return e, peer
}

func TestStdlibExchangesDataInRecordsSplitAnywhere(t *testing.T) {
	eachRole(t, func(t *testing.T, client bool) {
		e, peer := withStdlib(t, client)
		for _, e.step = range []int{0, 3, 1000, MaxSealed - 1} {
			pass(t, peer, e, "theirs")
			pass(t, e, peer, "ours")
		}
	})
}

func TestStdlibFollowsAndAnswersKeyUpdates(t *testing.T) {
	eachRole(t, func(t *testing.T, client bool) {
		e, peer := withStdlib(t, client)
		for range 3 {
			before := e.read.Secret
			e.requestUpdate(t)
			pass(t, e, peer, "new key")
			pass(t, peer, e, "reply")
			if bytes.Equal(before, e.read.Secret) {
				t.Fatal("the read key did not change")
			}
		}
	})
}

func TestStdlibAcceptsPaddedRecords(t *testing.T) {
	e, peer := withStdlib(t, true)
	// Sealing with type 0 leaves the real type and the zeros before it as the end.
	_, err := e.socket.Write(e.appendRecord(nil, 0, append([]byte("padded\x17"), make([]byte, 100)...)...))
	expect.NoError(t, err)
	expectData(t, peer, []byte("padded"))
}

func TestAlertsCrossBothWays(t *testing.T) {
	eachRole(t, func(t *testing.T, client bool) {
		e, peer := withStdlib(t, client)
		expect.NoError(t, peer.CloseWrite())
		if _, err := e.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("after close_notify: %v", err)
		}
		_, err := e.socket.Write(e.AppendAlert(nil, alertDecodeError))
		expect.NoError(t, err)
		if _, err := peer.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), "error decoding message") {
			t.Errorf("the peer read %v", err)
		}
	})
}

func TestAFlippedBitIsRefusedByEitherEnd(t *testing.T) {
	e, peer := withStdlib(t, true)
	record := e.appendRecord(nil, typeData, 'x')
	record[HeaderSize] ^= 1
	_, err := e.socket.Write(record)
	expect.NoError(t, err)
	if n, err := peer.Read(make([]byte, 1)); n != 0 || err == nil {
		t.Fatalf("the peer read %d bytes, %v", n, err)
	}
	if _, err := e.Read(make([]byte, 1)); !errors.Is(err, alertBadRecordMAC) {
		t.Errorf("we read %v, want the peer's alert", err)
	}

	e, peer = withStdlib(t, false)
	_, err = io.WriteString(peer, "x")
	expect.NoError(t, err)
	record = make([]byte, HeaderSize+1+TrailerSize)
	_, err = io.ReadFull(e.socket, record)
	expect.NoError(t, err)
	state := e.Export()
	for bit := range 8 * len(record) {
		conn, err := Resume(state)
		expect.NoError(t, err)
		flipped := append(bytes.Clone(record), make([]byte, MaxRecord)...)
		flipped[bit/8] ^= 1 << (bit % 8)
		if data, _, err := conn.Open(flipped); len(data) > 0 || err == nil {
			t.Errorf("bit %d: read %q, %v", bit, data, err)
		}
	}
}
