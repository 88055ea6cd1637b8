package hbone

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"strings"
	"syscall"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// engine is the event loop under a Dialer or a Server. Only that loop touches
// its maps.
type engine struct {
	*tunnel.Worker
	config  *tunnel.Config
	tunnels map[*tunnel.Tunnel]struct{}
	streams map[*Stream]struct{}
	closed  bool
	onEmpty func()
	stop    func() error
}

func startEngine(options Options) (*engine, error) {
	config, err := options.config()
	if err != nil {
		return nil, err
	}
	worker, err := tunnel.NewWorker()
	if err != nil {
		return nil, err
	}
	e := &engine{Worker: worker, config: config, tunnels: map[*tunnel.Tunnel]struct{}{}, streams: map[*Stream]struct{}{}}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- worker.Run(ctx) }()
	e.stop = func() error {
		e.Call(e.closeAll)
		cancel()
		return <-done
	}
	return e, nil
}

func (e *engine) closeAll() {
	e.closed = true
	for s := range e.streams {
		s.inner.Abort(net.ErrClosed)
	}
	for t := range e.tunnels {
		t.Close(net.ErrClosed)
	}
}

// secured is a connection whose TLS handshake is over.
type secured struct {
	fd            int
	records       *tlsrecord.Conn
	state         tls.ConnectionState
	local, remote net.Addr
}

type handshakeFunc func(context.Context, tlsrecord.Transport, *tls.Config) (*tlsrecord.Conn, tls.ConnectionState, error)

// secure takes over conn, also when it fails.
func secure(ctx context.Context, conn net.Conn, config *tls.Config, handshake handshakeFunc) (*secured, error) {
	defer conn.Close()
	file, ok := conn.(syscall.Conn)
	if !ok {
		return nil, fmt.Errorf("a %T has no socket to run a tunnel on", conn)
	}
	config = config.Clone()
	config.NextProtos = []string{"h2"}
	s := &secured{local: conn.LocalAddr(), remote: conn.RemoteAddr()}
	var err error
	if s.records, s.state, err = handshake(ctx, conn, config); err != nil {
		return nil, fmt.Errorf("TLS handshake with %s: %w", s.remote, err)
	}
	s.fd, err = rawfd.Dup(file)
	return s, err
}

func (e *engine) addTunnel(conn *secured, owner tunnel.Owner) (*tunnel.Tunnel, error) {
	t, err := e.NewTunnel(conn.fd, conn.records, e.config, owner)
	if err == nil {
		e.tunnels[t] = struct{}{}
	}
	return t, err
}

func (e *engine) removeTunnel(t *tunnel.Tunnel) {
	delete(e.tunnels, t)
	e.checkEmpty()
}

func (e *engine) checkEmpty() {
	if e.onEmpty != nil && len(e.tunnels)+len(e.streams) == 0 {
		e.onEmpty()
	}
}

func toFields(header http.Header) (tunnel.Fields, error) {
	var fields tunnel.Fields
	for name, values := range header {
		for _, value := range values {
			f := tunnel.Field{Name: strings.ToLower(name), Value: value}
			if !tunnel.ValidField(f) {
				return nil, fmt.Errorf("header %q or its value is not allowed in HTTP/2", name)
			}
			fields = append(fields, f)
		}
	}
	return fields, nil
}

func toHeader(fields tunnel.Fields) http.Header {
	header := make(http.Header, len(fields))
	for _, f := range fields {
		header.Add(f.Name, f.Value)
	}
	return header
}
