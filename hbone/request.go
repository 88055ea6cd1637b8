package hbone

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// Request asks for a stream. Only its first answer counts.
type Request struct {
	// Authority is the host and port that the client wants to reach.
	Authority string
	Header    http.Header
	// TLS describes the tunnel, with the client's certificates.
	TLS        tls.ConnectionState
	RemoteAddr net.Addr

	ctx      context.Context
	owner    *serverOwner
	inner    *tunnel.Stream
	answered bool
}

// Context ends when the client gives up before the answer, or the handler returns.
func (r *Request) Context() context.Context { return r.ctx }

// answer runs f on the event loop, unless there has been an answer.
func (r *Request) answer(f func() error) error {
	err := net.ErrClosed
	r.owner.engine.Call(func() {
		if r.answered {
			err = errors.New("hbone: the request has been answered")
			return
		}
		r.answered = true
		r.owner.unanswered--
		err = f()
	})
	return err
}

// Accept answers with status 200 and header, which may be nil.
func (r *Request) Accept(header http.Header) (*Stream, error) {
	fields, err := toFields(header)
	if err != nil {
		return nil, err
	}
	var s *Stream
	err = r.answer(func() (err error) {
		var fd int
		err = context.Cause(r.ctx)
		if err == nil {
			s, fd, err = r.owner.engine.newStream(r.inner, r.owner.under, r.Header)
		}
		if err != nil {
			r.inner.Refuse(http.StatusServiceUnavailable)
			return err
		}
		r.inner.Accept(fd, fields, streamObserver{s})
		return nil
	})
	return s, err
}

// Refuse answers with a status from 400 to 599. Any other is sent as 500.
func (r *Request) Refuse(status int) {
	if status < 400 || status > 599 {
		status = http.StatusInternalServerError
	}
	_ = r.answer(func() error { r.inner.Refuse(status); return nil })
}
