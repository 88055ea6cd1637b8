package hbone

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"

	"golang.org/x/net/http/httpguts"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// maxTries is how often a request is sent when tunnels refuse it unread.
const maxTries = 3

// StatusError is a server's refusal of a stream.
type StatusError struct{ Code int }

func (e *StatusError) Error() string {
	return fmt.Sprintf("the server answered %d %s", e.Code, http.StatusText(e.Code))
}

// Dialer opens streams. Those to one server share a tunnel until it is full.
// Its fields must not change after the first Dial.
type Dialer struct {
	// TLS holds our certificate and verifies servers. It is required.
	TLS *tls.Config
	// DialContext, if set, makes the TCP connections. They must implement
	// syscall.Conn, and carry their bytes on that socket unchanged.
	DialContext func(ctx context.Context, network, address string) (net.Conn, error)
	Options     Options

	once   sync.Once
	err    error
	engine *engine
	pool   tunnel.Pool[string]
	under  map[*tunnel.Tunnel]*secured
	ctx    context.Context
	cancel context.CancelFunc
	dials  sync.WaitGroup
	close  func() error
}

func (d *Dialer) start() {
	if d.TLS == nil {
		d.err = errors.New("the Dialer has no TLS configuration")
		return
	}
	d.engine, d.err = startEngine(d.Options)
	if d.err != nil {
		return
	}
	d.pool.Dial, d.under = d.dialTunnel, map[*tunnel.Tunnel]*secured{}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.close = sync.OnceValue(func() error {
		d.engine.Call(d.engine.closeAll)
		d.cancel()
		d.dials.Wait()
		return d.engine.stop()
	})
}

// Close resets all streams and closes all tunnels.
func (d *Dialer) Close() error {
	d.once.Do(func() { d.err = net.ErrClosed })
	if d.err != nil {
		return nil
	}
	return d.close()
}

// Dial asks the HBONE server at the address server for a stream to authority,
// which is a host and port. A refusal is a *StatusError.
func (d *Dialer) Dial(ctx context.Context, server, authority string, header http.Header) (*Stream, error) {
	s, err := d.dial(ctx, server, authority, header)
	if err != nil {
		return nil, fmt.Errorf("hbone: connecting to %q through %s: %w", authority, server, err)
	}
	return s, nil
}

func (d *Dialer) dial(ctx context.Context, server, authority string, header http.Header) (*Stream, error) {
	d.once.Do(d.start)
	if d.err != nil {
		return nil, d.err
	}
	if _, _, err := net.SplitHostPort(authority); err != nil || !httpguts.ValidHostHeader(authority) {
		return nil, errors.New("the authority is not a host and port")
	}
	fields, err := toFields(header)
	if err != nil {
		return nil, err
	}
	c := &call{dialer: d, server: server, request: tunnel.Request{Authority: authority, Fields: fields}, done: make(chan struct{})}
	if !d.engine.Post(c.try) {
		return nil, net.ErrClosed
	}
	defer context.AfterFunc(ctx, func() { d.engine.Post(func() { c.finish(nil, ctx.Err()) }) })()
	<-c.done
	return c.stream, c.err
}

// call is one Dial, on the event loop.
type call struct {
	dialer   *Dialer
	server   string
	request  tunnel.Request
	tries    int
	pending  *tunnel.Stream
	finished bool

	done   chan struct{}
	stream *Stream
	err    error
}

func (c *call) try() {
	d := c.dialer
	if d.engine.closed {
		c.finish(nil, net.ErrClosed)
		return
	}
	c.tries++
	d.pool.Get(c.server, func(t *tunnel.Tunnel, err error) {
		if err != nil || c.finished {
			c.finish(nil, err)
			return
		}
		under := d.under[t]
		c.pending = t.Open(c.request, func(s *tunnel.Stream, r tunnel.Response, err error) { c.answered(s, under, r, err) })
	})
}

func (c *call) answered(inner *tunnel.Stream, under *secured, r tunnel.Response, err error) {
	c.pending = nil
	switch {
	case errors.Is(err, tunnel.ErrRefused) && c.tries < maxTries:
		c.try()
	case err != nil:
		c.finish(nil, err)
	case r.Status != http.StatusOK:
		c.finish(nil, &StatusError{r.Status})
	default:
		s, fd, err := c.dialer.engine.newStream(inner, under, toHeader(r.Fields))
		if err != nil {
			inner.Abort(err)
		} else {
			inner.Attach(fd, streamObserver{s})
		}
		c.finish(s, err)
	}
}

func (c *call) finish(s *Stream, err error) {
	if c.finished {
		return
	}
	if c.pending != nil {
		c.pending.Abort(err)
	}
	c.finished, c.stream, c.err = true, s, err
	close(c.done)
}

func (d *Dialer) dialTunnel(server string, done func(*tunnel.Tunnel, error)) {
	if d.engine.closed {
		done(nil, net.ErrClosed)
		return
	}
	d.dials.Go(func() {
		conn, err := d.connect(server)
		// The engine stops only after this goroutine has ended.
		d.engine.Post(func() {
			var t *tunnel.Tunnel
			if err == nil {
				t, err = d.engine.addTunnel(conn, clientOwner{d, server})
			}
			if err == nil {
				d.under[t] = conn
			}
			done(t, err)
		})
	})
}

func (d *Dialer) connect(server string) (*secured, error) {
	ctx, cancel := context.WithTimeout(d.ctx, d.engine.config.SettingsTimeout)
	defer cancel()
	dial := d.DialContext
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	conn, err := dial(ctx, "tcp", server)
	if err != nil {
		return nil, err
	}
	config := d.TLS
	if config.ServerName == "" && !config.InsecureSkipVerify {
		config = config.Clone()
		config.ServerName, _, _ = net.SplitHostPort(server)
	}
	return secure(ctx, conn, config, tlsrecord.Client)
}

type clientOwner struct {
	d      *Dialer
	server string
}

func (clientOwner) Connect(*tunnel.Stream, tunnel.Request) {}

func (o clientOwner) TunnelClosed(t *tunnel.Tunnel, _ error) {
	delete(o.d.under, t)
	o.d.pool.Prune(o.server)
	o.d.engine.removeTunnel(t)
}
