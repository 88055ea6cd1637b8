package tlsrecord

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"net"
	"time"
)

// Transport is the stream that a handshake runs on. Both net.Conn and a
// non-blocking *os.File are one.
type Transport interface {
	io.ReadWriter
	SetDeadline(time.Time) error
}

// Client runs a TLS 1.3 handshake as the client, and reads no byte past its
// end. The server's verdict on our certificate comes later, as an alert.
func Client(ctx context.Context, t Transport, config *tls.Config) (*Conn, tls.ConnectionState, error) {
	return handshake(ctx, t, config, true)
}

// Server runs a TLS 1.3 handshake as the server, and reads no byte past its end.
func Server(ctx context.Context, t Transport, config *tls.Config) (*Conn, tls.ConnectionState, error) {
	return handshake(ctx, t, config, false)
}

func handshake(ctx context.Context, t Transport, config *tls.Config, client bool) (*Conn, tls.ConnectionState, error) {
	var secrets secrets
	config = secrets.tap(config)
	start := tls.Server
	if client {
		start = tls.Client
	}
	conn := start(&recordwise{Transport: t}, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return nil, tls.ConnectionState{}, err
	}
	peer := conn.ConnectionState()
	state := State{Suite: peer.CipherSuite, Client: client, Read: Keys{Secret: secrets.client}, Write: Keys{Secret: secrets.server}}
	if client {
		state.Read, state.Write = state.Write, state.Read
	}
	c, err := Resume(state)
	return c, peer, err
}

// secrets receives the key log, the only way to learn traffic secrets from
// crypto/tls.
type secrets struct{ client, server []byte }

// tap returns config with the settings that the record layer depends on.
// Without tickets, crypto/tls seals nothing under the traffic secrets, so both
// sequence numbers start at 0.
func (s *secrets) tap(config *tls.Config) *tls.Config {
	config = config.Clone()
	config.MinVersion = tls.VersionTLS13
	config.SessionTicketsDisabled = true
	if log := config.KeyLogWriter; log != nil {
		config.KeyLogWriter = io.MultiWriter(s, log)
	} else {
		config.KeyLogWriter = s
	}
	if choose := config.GetConfigForClient; choose != nil {
		config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			if chosen == nil || err != nil {
				return nil, err
			}
			return s.tap(chosen), nil
		}
	}
	return config
}

func (s *secrets) Write(line []byte) (n int, err error) {
	fields := bytes.Fields(line)
	if len(fields) != 3 {
		return 0, errors.New("tls: malformed key log line")
	}
	switch string(fields[0]) {
	case "CLIENT_TRAFFIC_SECRET_0":
		s.client, err = hex.AppendDecode(nil, fields[2])
	case "SERVER_TRAFFIC_SECRET_0":
		s.server, err = hex.AppendDecode(nil, fields[2])
	}
	return len(line), err
}

// recordwise ends every read at a record boundary, because crypto/tls would
// otherwise read ahead and keep the first application data to itself.
type recordwise struct {
	Transport
	header   [HeaderSize]byte
	unserved []byte // the part of header that the caller has yet to read
	body     int    // bytes of the current record that are still in Transport
}

func (r *recordwise) Read(p []byte) (int, error) {
	if len(r.unserved) == 0 && r.body == 0 {
		if _, err := io.ReadFull(r.Transport, r.header[:]); err != nil {
			return 0, err
		}
		r.unserved, r.body = r.header[:], int(binary.BigEndian.Uint16(r.header[3:]))
	}
	if len(r.unserved) > 0 {
		n := copy(p, r.unserved)
		r.unserved = r.unserved[n:]
		return n, nil
	}
	n, err := r.Transport.Read(p[:min(len(p), r.body)])
	r.body -= n
	return n, err
}

// Close is how crypto/tls interrupts a handshake. The transport stays the caller's.
func (r *recordwise) Close() error                       { return r.SetDeadline(time.Unix(1, 0)) }
func (r *recordwise) SetReadDeadline(t time.Time) error  { return r.SetDeadline(t) }
func (r *recordwise) SetWriteDeadline(t time.Time) error { return r.SetDeadline(t) }
func (r *recordwise) LocalAddr() net.Addr                { return &net.TCPAddr{} }
func (r *recordwise) RemoteAddr() net.Addr               { return &net.TCPAddr{} }
