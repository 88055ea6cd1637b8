// Package probe makes one connection that carries no data, and says what became of it.
package probe

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

const dialTimeout = 10 * time.Second

// Result is what a client saw.
type Result struct {
	// Open is true if the server spoke, or if the connection outlasted the hold.
	Open   bool   `json:"open"`
	Detail string `json:"detail"`
}

// Dialer opens a connection from where the probe starts.
type Dialer func(ctx context.Context, network, address string) (net.Conn, error)

// Connect dials, and then waits for as long as hold: in a captured pod the
// handshake is with the local proxy, so a refusal comes only afterwards. An
// error means that no attempt was made.
func Connect(ctx context.Context, dial Dialer, to netip.AddrPort, hold time.Duration) (Result, error) {
	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := dial(dialCtx, "tcp", to.String())
	switch {
	case ctx.Err() != nil && err != nil:
		return Result{}, context.Cause(ctx)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return Result{Detail: "no answer in " + dialTimeout.String()}, nil
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return refused(err), nil
	case err != nil:
		return Result{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := conn.SetReadDeadline(time.Now().Add(hold)); err != nil {
		return Result{}, err
	}
	switch _, err := conn.Read(make([]byte, 1)); {
	case ctx.Err() != nil:
		return Result{}, context.Cause(ctx)
	case err == nil:
		return Result{Open: true, Detail: "the server spoke"}, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Result{Open: true, Detail: "still open after " + hold.String()}, nil
	case errors.Is(err, io.EOF):
		return Result{Detail: "closed with no data"}, nil
	default:
		return refused(err), nil
	}
}

func refused(err error) Result {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return Result{Detail: err.Error()}
}
