package handover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// offerTimeout is the longest that a predecessor may be silent in mid-handover.
const offerTimeout = time.Minute

var (
	// ErrNoPredecessor means that no proxy listens at the path.
	ErrNoPredecessor = errors.New("no proxy to take over from")
	// ErrVersion means that the two releases share no state format.
	ErrVersion = errors.New("no handover format in common")
)

// Predecessor is the successor's end. It stays open for the successor's whole
// life: the predecessor takes its closing as the sign to serve again.
type Predecessor struct {
	// Pods are those whose listeners will be offered, by UID.
	Pods map[string]Pod
	conn *net.UnixConn
}

// Connect greets the proxy that listens at path.
func Connect(path string) (*Predecessor, error) {
	conn, err := nodesock.Dial("unix", path)
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, ErrNoPredecessor
	} else if err != nil {
		return nil, err
	}
	p := &Predecessor{conn: conn}
	if err := p.greet(); err != nil {
		conn.Close()
		return nil, fmt.Errorf("greeting the proxy at %s: %w", path, err)
	}
	return p, nil
}

func (p *Predecessor) greet() error {
	_ = p.conn.SetDeadline(time.Now().Add(replyTimeout))
	payload, err := json.Marshal(hello{Versions: []int{Version}, Revision: Revision})
	if err != nil {
		return err
	}
	if err := send(p.conn, message{kind: kindHello, payload: payload}); err != nil {
		return err
	}
	m, err := receive(p.conn, kindWelcome)
	if err != nil {
		return err
	}
	var w welcome
	if err := json.Unmarshal(m.payload, &w); err != nil {
		return err
	}
	if w.Version != Version {
		return ErrVersion
	}
	p.Pods = w.Pods
	return nil
}

// Alive reports whether the predecessor still waits for Take.
func (p *Predecessor) Alive() bool {
	err := rawfd.Use(p.conn, func(fd int) error {
		_, _, err := syscall.Recvfrom(fd, make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
		return err
	})
	return errors.Is(err, syscall.EAGAIN)
}

// Prepare checks a parcel without touching its sockets. If the parcel is
// committed, adopt is called and takes over the descriptors.
type Prepare func(*Parcel) (adopt func(), err error)

// Take receives parcels until the predecessor is done. After an error, what
// was adopted so far is still the caller's.
func (p *Predecessor) Take(ctx context.Context, prepare Prepare) error {
	defer context.AfterFunc(ctx, func() { p.conn.Close() })()
	_ = p.conn.SetDeadline(time.Now().Add(offerTimeout))
	if err := send(p.conn, message{kind: kindBegin}); err != nil {
		return fmt.Errorf("beginning the handover: %w", err)
	}
	for {
		_ = p.conn.SetDeadline(time.Now().Add(offerTimeout))
		m, err := receive(p.conn, kindOffer, kindDone)
		switch {
		case errors.Is(err, rawfd.ErrLost):
			err = p.decline(err)
		case err == nil && m.kind == kindDone:
			return nil
		case err == nil:
			err = p.consider(m, prepare)
		}
		if err != nil {
			return fmt.Errorf("taking over: %w", err)
		}
	}
}

func (p *Predecessor) consider(offer message, prepare Prepare) error {
	var adopt func()
	parcel, err := Decode(offer.payload, offer.fds)
	if err == nil {
		adopt, err = prepare(parcel)
	}
	if err != nil {
		rawfd.CloseAll(offer.fds)
		return p.decline(err)
	}
	err = send(p.conn, message{kind: kindAccept})
	if err == nil {
		_, err = receive(p.conn, kindCommit)
	}
	if err != nil {
		rawfd.CloseAll(offer.fds)
		return err
	}
	adopt()
	return nil
}

func (p *Predecessor) decline(reason error) error {
	return send(p.conn, message{kind: kindDecline, payload: []byte(reason.Error())})
}

// Close ends the connection.
func (p *Predecessor) Close() error { return p.conn.Close() }
