package ztunnelapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

// reply is one acknowledgement, or the error that ended the connection.
type reply struct {
	refusal string
	denied  bool
	err     error
}

// serve runs one connection of the server.
func (s *Server) serve(ctx context.Context, conn *net.UnixConn) {
	log := s.config.Logger
	in := &receiver{conn: conn}
	var hello zdspb.Hello
	if err := s.readHello(in, &hello); err != nil {
		if ctx.Err() == nil && !errors.Is(err, io.EOF) {
			log.Warn("dropped a ZDS peer that sent no valid hello", "error", err)
		}
		return
	}

	p := s.join(hello.Judges)
	log.Info("proxy connected", "proxies", s.Proxies())

	// Reading all the time is what notices at once that an idle proxy has gone.
	replies, done := make(chan reply), make(chan struct{})
	var reading sync.WaitGroup
	reading.Go(func() {
		for {
			select {
			case replies <- readReply(in):
			case <-done:
				return
			}
		}
	})
	err := s.keepInStep(p, conn, replies)
	s.leave(p)
	close(done)
	conn.Close()
	reading.Wait()

	switch {
	case ctx.Err() != nil:
		return
	case errors.Is(err, io.EOF):
		log.Info("proxy disconnected", "proxies", s.Proxies())
	default:
		log.Warn("dropped a proxy", "error", err, "proxies", s.Proxies())
	}
	s.config.OnChange()
}

func (s *Server) readHello(in *receiver, hello *zdspb.Hello) error {
	if err := in.conn.SetReadDeadline(time.Now().Add(s.config.Timeout)); err != nil {
		return err
	}
	fds, err := in.receive(hello)
	if err != nil {
		return err
	}
	rawfd.CloseAll(fds)
	// A later version is the newer side, so it is the one that has to adapt.
	if hello.Version < zdspb.Hello_V1 {
		return fmt.Errorf("%w: it names no protocol version", errMalformed)
	}
	return in.conn.SetReadDeadline(time.Time{})
}

func readReply(in *receiver) reply {
	var response zdspb.Response
	fds, err := in.receive(&response)
	rawfd.CloseAll(fds)
	if err == nil && response.GetAck() == nil {
		err = fmt.Errorf("%w: not an acknowledgement", errMalformed)
	}
	return reply{refusal: response.GetAck().GetError(), denied: response.GetAck().GetDenied(), err: err}
}

// keepInStep sends p what it lacks until the connection fails.
func (s *Server) keepInStep(p *proxy, conn *net.UnixConn, replies <-chan reply) error {
	for {
		st, caughtUp, err := s.next(p)
		if err != nil {
			return err
		}
		if caughtUp {
			s.config.OnChange()
		}
		if st == nil {
			select {
			case <-p.wake:
				continue
			case r := <-replies:
				return cmp.Or(r.err, errors.New("it acknowledged a request that was not sent"))
			}
		}

		r := s.exchange(conn, st, replies)
		if r.err != nil {
			return r.err
		}
		endsSnapshot := st.request.GetSnapshotEnd() != nil
		if endsSnapshot && r.refusal != "" {
			return fmt.Errorf("it refused the snapshot: %s", r.refusal)
		}
		s.acknowledge(p, st, r)
		if endsSnapshot {
			s.config.OnChange()
		}
	}
}

// exchange sends one request and waits for its reply. Requests have no ids, so
// a timeout must end the connection: a late reply would be taken for the next one.
func (s *Server) exchange(conn *net.UnixConn, st *step, replies <-chan reply) reply {
	err := conn.SetWriteDeadline(time.Now().Add(s.config.Timeout))
	if err == nil {
		err = send(conn, st.request, st.netns)
	}
	if st.netns != nil {
		st.netns.Close()
	}
	if err != nil {
		return reply{err: err}
	}
	select {
	case r := <-replies:
		return r
	case <-time.After(s.config.Timeout):
		return reply{err: fmt.Errorf("no acknowledgement within %v", s.config.Timeout)}
	}
}
