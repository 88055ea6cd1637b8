package proxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
)

const (
	firstUnprivileged, firstEphemeral = 1024, 32768
	// maxPortTries is how many ports below the ephemeral ones are tried before the kernel picks.
	maxPortTries = 8
)

// dial is one TCP connect from inside a pod, on a shard's loop.
type dial struct {
	shard *shard
	fd    int
	to    netip.AddrPort
	done  func(fd int, err error) // nil unless a connect is under way
	timer loop.Timer
}

// start connects to an address, and calls done now or later. If from has an
// address, that is the source, and its port is the first of several low ones to try.
func (d *dial) start(sh *shard, from, to netip.AddrPort, done func(fd int, err error)) {
	d.shard, d.to, d.done = sh, to, done
	err := d.connect(from)
	for tries := 1; from.Port() != 0 && (errors.Is(err, unix.EADDRINUSE) || errors.Is(err, unix.EADDRNOTAVAIL)); tries++ {
		unix.Close(d.fd)
		port := firstUnprivileged + rand.N[uint16](firstEphemeral-firstUnprivileged)
		if tries == maxPortTries {
			port = 0
		}
		from = netip.AddrPortFrom(from.Addr(), port)
		err = d.connect(from)
	}
	pending := false
	if err == nil { // over loopback the whole handshake has already happened
		pending, err = d.outcome()
	}
	if pending {
		err = sh.Watch(d.fd, d)
	}
	if err != nil || !pending {
		d.finish(err)
		return
	}
	d.timer.Fire = func() {
		sh.pod.proxy.metrics.reached(sh.pod, limitConnectTime)
		d.finish(os.ErrDeadlineExceeded)
	}
	sh.Start(&d.timer, sh.pod.proxy.config.Limits.ConnectTimeout)
}

func (d *dial) connect(from netip.AddrPort) (err error) {
	domain := sock.Family(d.to.Addr())
	if d.fd, err = d.shard.pod.tcpSocket(domain); err != nil {
		return err
	}
	if from.Addr().IsValid() {
		// Without a port, connect picks one that is free for this destination,
		// instead of bind picking one that is free for all.
		level, option := unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT
		if from.Port() != 0 {
			level, option = unix.SOL_SOCKET, unix.SO_REUSEADDR
		}
		if err := errors.Join(sock.SetTransparent(d.fd, domain), sock.SetOption(d.fd, level, option, 1), sock.Bind(d.fd, from)); err != nil {
			return err
		}
	}
	if errno := sock.Connect(d.fd, d.to); errno != unix.EINPROGRESS {
		return sock.Error("connect", errno)
	}
	return nil
}

// outcome connects again, which reports how the first call has fared.
func (d *dial) outcome() (pending bool, err error) {
	errno := sock.Connect(d.fd, d.to)
	if errno == unix.EALREADY || errno == unix.EISCONN {
		return errno == unix.EALREADY, nil
	}
	return false, sock.Error("connect", errno)
}

// Ready implements loop.Handler.
func (d *dial) Ready(uint32) {
	if pending, err := d.outcome(); !pending {
		d.finish(err)
	}
}

// poll finishes a connect that is under way, if the kernel has.
func (d *dial) poll() {
	if d.done != nil {
		d.Ready(0)
	}
}

func (d *dial) finish(err error) {
	done, fd := d.done, d.fd
	if err != nil {
		d.cancel()
		done(noSocket, &dialError{d.to, err})
		return
	}
	d.release()
	done(fd, nil)
}

// cancel gives up a connect that is under way, without calling done.
func (d *dial) cancel() {
	fd, underWay := d.fd, d.done != nil
	d.release()
	if underWay && fd != noSocket {
		unix.Close(fd)
	}
}

func (d *dial) release() {
	if d.timer.Fire != nil {
		d.shard.Stop(&d.timer)
		d.shard.Unwatch(d.fd)
	}
	d.fd, d.done, d.timer.Fire = noSocket, nil, nil
}

type dialError struct {
	to  netip.AddrPort
	err error
}

func (e *dialError) Error() string { return fmt.Sprintf("connecting to %s: %v", e.to, e.err) }
func (e *dialError) Unwrap() error { return e.err }
