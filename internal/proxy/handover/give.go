package handover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

const (
	// replyTimeout bounds how long a parcel's connections can stand still
	// because of a successor that hangs.
	replyTimeout = 5 * time.Second
	// timePerByte is added for a parcel's size: stalled readers can make it large.
	timePerByte = time.Second / (8 << 20)
	// heartbeat keeps the successor, which waits for offerTimeout, from giving up.
	heartbeat     = offerTimeout / 4
	maxSuccessors = 4
)

// ErrDeclined means that the successor cannot use one parcel. It may take others.
var ErrDeclined = errors.New("the successor declined")

// Successor is the proxy that takes over.
type Successor struct {
	// Revision is the latest one whose fields it reads.
	Revision int

	conn    *net.UnixConn
	offered time.Time
}

// Giver is the predecessor's proxy.
type Giver interface {
	// Pods returns the pods that it listens in, by UID.
	Pods() map[string]Pod
	// Give offers all that can move. After an error it serves on with what it kept.
	Give(ctx context.Context, to *Successor) error
}

// Server is the predecessor's end.
type Server struct {
	Path  string
	Giver Giver
	// Retired is called once a successor has taken over, and the socket is its to bind.
	Retired func()
	Logger  *slog.Logger
}

// Run serves successors. It returns when ctx ends, or when a successor that
// has taken over has exited.
func (s *Server) Run(ctx context.Context) error {
	listening, stopListening := context.WithCancel(ctx)
	defer stopListening()
	var giving sync.Mutex
	var successor *net.UnixConn
	socket := nodesock.Server{Network: "unix", Path: s.Path, MaxConns: maxSuccessors, Logger: s.Logger}
	socket.Handle = func(ctx context.Context, conn *net.UnixConn) {
		to, err := s.greet(conn)
		if err == nil {
			giving.Lock()
			defer giving.Unlock()
			err = ctx.Err()
			if err == nil {
				err = s.Giver.Give(ctx, to)
			}
		}
		if err == nil {
			successor, err = duplicate(conn)
		}
		switch {
		case err == nil:
			stopListening()
		case ctx.Err() == nil && !errors.Is(err, io.EOF):
			s.Logger.Warn("a handover failed, so this proxy carries on", "error", err)
		}
	}
	err := socket.Run(listening)
	if err != nil || successor == nil {
		return err
	}
	defer successor.Close()
	defer context.AfterFunc(ctx, func() { successor.Close() })()
	// done comes after the listener has closed, so that only one process ever tends the path.
	if send(successor, message{kind: kindDone}) == nil {
		s.Retired()
		_, _ = io.Copy(io.Discard, successor)
	}
	return nil
}

// duplicate lets a connection outlive its handler.
func duplicate(conn *net.UnixConn) (*net.UnixConn, error) {
	fd, err := rawfd.Dup(conn)
	if err != nil {
		return nil, err
	}
	return rawfd.UnixConn(fd)
}

// greet returns once the successor is ready to begin.
func (s *Server) greet(conn *net.UnixConn) (*Successor, error) {
	_ = conn.SetDeadline(time.Now().Add(replyTimeout))
	m, err := receive(conn, kindHello)
	if err != nil {
		return nil, err
	}
	var h hello
	if err := json.Unmarshal(m.payload, &h); err != nil {
		return nil, fmt.Errorf("reading the successor's hello: %w", err)
	}
	var w welcome
	if slices.Contains(h.Versions, Version) {
		w = welcome{Version, s.Giver.Pods()}
	}
	payload, err := json.Marshal(w)
	if err != nil {
		return nil, err
	}
	if err := send(conn, message{kind: kindWelcome, payload: payload}); err != nil {
		return nil, err
	}
	if w.Version == 0 {
		return nil, fmt.Errorf("%w: it reads %v, and this release writes %d", ErrVersion, h.Versions, Version)
	}
	_ = conn.SetDeadline(time.Time{})
	_, err = receive(conn, kindBegin)
	return &Successor{Revision: h.Revision, conn: conn, offered: time.Now()}, err
}

// KeepWaiting tells the successor that more is to come, if it has not heard for long.
func (s *Successor) KeepWaiting() error {
	if time.Since(s.offered) < heartbeat {
		return nil
	}
	_, err := s.Offer(&Parcel{})
	if errors.Is(err, ErrDeclined) {
		return nil
	}
	return err
}

// Offer sends a parcel whose sockets the caller has stopped using. After nil
// they are the successor's, and the caller closes the descriptors returned. After
// an error they are still the caller's.
func (s *Successor) Offer(p *Parcel) ([]int, error) {
	data, fds, err := p.Encode()
	if err != nil {
		return nil, err
	}
	conn := s.conn
	s.offered = time.Now()
	_ = conn.SetDeadline(s.offered.Add(replyTimeout + time.Duration(len(data))*timePerByte))
	if err := send(conn, message{kindOffer, data, fds}); err != nil {
		return nil, fmt.Errorf("sending a parcel: %w", err)
	}
	reply, err := receive(conn, kindAccept, kindDecline)
	if err != nil {
		return nil, fmt.Errorf("waiting for the successor: %w", err)
	}
	if reply.kind == kindDecline {
		return nil, fmt.Errorf("%w: %q", ErrDeclined, reply.payload)
	}
	// commit is a single write of a few bytes to a drained socket, so it is
	// either all there for the successor to read, or not at all.
	if err := send(conn, message{kind: kindCommit}); err != nil {
		return nil, fmt.Errorf("committing a parcel: %w", err)
	}
	return fds, nil
}
