package proxy

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
)

// dial is one TCP connect from inside a pod, on a shard's loop.
type dial struct {
	shard *shard
	fd    int
	from  source
	to    netip.AddrPort
	done  func(fd int, err error) // nil unless a connect is under way
	timer loop.Timer

	began, deadline time.Duration
}

// start connects to an address, and calls done now or later.
func (d *dial) start(sh *shard, from source, to netip.AddrPort, done func(fd int, err error)) {
	d.shard, d.from, d.to, d.done, d.began = sh, from, to, done, sh.Now()
	if d.deadline == 0 {
		d.deadline = sh.Now() + sh.pod.proxy.config.Limits.ConnectTimeout
	}
	err := d.connectFromAnyPort(from)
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
	sh.Start(&d.timer, d.deadline-sh.Now())
}

// again sends a new SYN for a connect that is under way, and keeps its deadline.
func (d *dial) again() {
	done, deadline := d.done, d.deadline
	d.cancel()
	d.deadline = deadline
	d.start(d.shard, d.from, d.to, done)
}

func (d *dial) connectFromAnyPort(from source) error {
	pod := d.shard.pod
	for try := range from.tries {
		port := pod.choosePort(from, try)
		if pod.clashes(from, port, d.to) {
			continue
		}
		err := d.connect(from, port)
		if !errors.Is(err, unix.EADDRINUSE) && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return err
		}
		unix.Close(d.fd)
	}
	if from.tunnel {
		d.fd = noSocket
		return unix.EADDRNOTAVAIL
	}
	return d.connect(from, 0)
}

func (d *dial) connect(from source, port uint16) (err error) {
	domain := sock.Family(d.to.Addr())
	if d.fd, err = d.shard.pod.tcpSocket(domain); err != nil {
		return err
	}
	if err := from.apply(d.fd, domain, port); err != nil {
		return err
	}
	if errno := sock.Connect(d.fd, d.to); errno != unix.EINPROGRESS {
		return sock.Error("connect", errno)
	}
	return nil
}

func (d *dial) outcome() (pending bool, err error) {
	pending, errno := sock.Connected(d.fd)
	return pending, sock.Error("connect", errno)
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
	d.fd, d.done, d.timer.Fire, d.deadline = noSocket, nil, nil, 0
}

type dialError struct {
	to  netip.AddrPort
	err error
}

func (e *dialError) Error() string { return fmt.Sprintf("connecting to %s: %v", e.to, e.err) }
func (e *dialError) Unwrap() error { return e.err }
