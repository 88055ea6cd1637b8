package hbone

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

const (
	// maxHandshakes is how many connections may be in their TLS handshake.
	// Further ones wait in the listener's queue.
	maxHandshakes = 1024
	// maxHandlers is how many requests of one tunnel may wait for an answer,
	// as a multiple of MaxStreams. Cancelled requests count until their
	// handlers return, so resetting them does not buy a client more.
	maxHandlers = 2
	acceptRetry = 100 * time.Millisecond
)

// Server answers HBONE requests.
type Server struct {
	// TLS holds our certificate, and should require and verify the client's.
	TLS *tls.Config
	// Handler runs in a goroutine of its own for each request. One that returns
	// without an answer refuses with status 503. A Stream may outlive it.
	Handler func(*Request)
	// OnError, if set, is told why a handshake or a tunnel failed. It must not block.
	OnError func(error)
	// DrainTimeout is how long open streams may go on once Serve's context has ended.
	DrainTimeout time.Duration
	Options      Options
}

// Serve answers connections from l until ctx ends, and closes l. It then sends
// GOAWAY, lets open streams finish within DrainTimeout, resets the rest, and
// returns once every handler has.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	defer l.Close()
	if s.TLS == nil || s.Handler == nil {
		return errors.New("hbone: the Server needs a TLS configuration and a Handler")
	}
	e, err := startEngine(s.Options)
	if err != nil {
		return err
	}
	run := &serving{Server: s, engine: e}
	run.ctx, run.cancel = context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, func() { l.Close() })()
	err = run.accept(ctx, l)
	run.drain()
	err = errors.Join(err, e.stop())
	run.cancel()
	run.handlers.Wait()
	return err
}

// serving is one call of Serve.
type serving struct {
	*Server
	engine   *engine
	ctx      context.Context
	cancel   context.CancelFunc
	handlers sync.WaitGroup
}

func (s *serving) accept(ctx context.Context, l net.Listener) error {
	var handshakes sync.WaitGroup
	defer handshakes.Wait()
	slots := make(chan struct{}, maxHandshakes)
	for {
		conn, err := l.Accept()
		switch {
		case err == nil:
			slots <- struct{}{}
			handshakes.Go(func() { s.report(s.handshake(ctx, conn)); <-slots })
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			s.report(err)
			time.Sleep(acceptRetry)
		default:
			return fmt.Errorf("hbone: %w", err)
		}
	}
}

func (s *serving) report(err error) {
	if err != nil && s.OnError != nil {
		s.OnError(err)
	}
}

func (s *serving) handshake(ctx context.Context, raw net.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, s.engine.config.SettingsTimeout)
	defer cancel()
	conn, err := secure(ctx, raw, s.TLS, tlsrecord.Server)
	if err == nil {
		s.engine.Call(func() { _, err = s.engine.addTunnel(conn, &serverOwner{serving: s, under: conn}) })
	}
	return err
}

func (s *serving) drain() {
	ctx, cancel := context.WithTimeout(s.ctx, s.DrainTimeout)
	defer cancel()
	e := s.engine
	e.Call(func() {
		e.onEmpty = cancel
		for t := range e.tunnels {
			t.Drain()
		}
		e.checkEmpty()
	})
	<-ctx.Done()
}

type serverOwner struct {
	*serving
	under      *secured
	unanswered int
}

func (o *serverOwner) Connect(inner *tunnel.Stream, r tunnel.Request) {
	if o.unanswered >= maxHandlers*o.engine.config.MaxStreams {
		inner.Refuse(http.StatusServiceUnavailable)
		return
	}
	o.unanswered++
	request := &Request{
		Authority: r.Authority, Header: toHeader(r.Fields), TLS: o.under.state, RemoteAddr: o.under.remote,
		owner: o, inner: inner,
	}
	var cancel context.CancelCauseFunc
	request.ctx, cancel = context.WithCancelCause(o.ctx)
	inner.OnCancel(cancel)
	o.handlers.Go(func() {
		defer cancel(nil)
		defer request.Refuse(http.StatusServiceUnavailable)
		o.Handler(request)
	})
}

func (o *serverOwner) TunnelClosed(t *tunnel.Tunnel, err error) {
	if err != nil && !o.engine.closed {
		o.report(fmt.Errorf("tunnel from %s: %w", o.under.remote, err))
	}
	o.engine.removeTunnel(t)
}
