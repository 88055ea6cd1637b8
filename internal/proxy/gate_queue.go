package proxy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns"
)

// When a gate has its queues. It may hold SYNs only while this proxy alone
// listens in the pod: a socket that came out of another proxy's listener would
// be dialled for a second time.

const gateRetry = time.Second

var errSharedListener = errors.New("another proxy listens in the pod")

// openGate starts to hold SYNs, now or once that is possible. The caller holds pod.mu.
func (pod *pod) openGate() {
	if !pod.wantsGate() || pod.gate.isOpen() {
		return
	}
	_ = pod.bindQueues() // The review tries again, and reports.
	pod.reviewGate()
}

func (pod *pod) wantsGate() bool {
	isOutbound := func(l *listener) bool { return l.Role == handover.RoleOutbound }
	return pod.proxy.config.Limits.HeldSYNs > 0 && pod.ctx.Err() == nil && slices.ContainsFunc(pod.listeners, isOutbound)
}

func (pod *pod) bindQueues() error {
	fd, err := pod.ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	// The kernel's queue has the SYNs that are held, and as many again that are still to be read.
	err = nfqueue.Bind(fd, pod.proxy.config.Limits.HeldSYNs+backlog, wellknown.OutboundQueue, wellknown.InboundQueue, wellknown.ForwardQueue)
	if err != nil {
		unix.Close(fd)
		return err
	}
	return pod.gate.open(fd, nil)
}

// reviewGate looks for another proxy in the background, and keeps the gate closed for as long as there is one.
func (pod *pod) reviewGate() {
	if !pod.reviewing.CompareAndSwap(false, true) {
		return
	}
	pod.proxy.offloaded.Go(func() {
		defer pod.reviewing.Store(false)
		for {
			err := pod.settleGate()
			if err == nil {
				return
			}
			// EPERM also says that the queue is another proxy's.
			if !errors.Is(err, errSharedListener) && !errors.Is(err, unix.EPERM) {
				pod.proxy.metrics.sayNoQueue(err)
				return
			}
			if !pace.Sleep(pod.ctx, gateRetry) {
				return
			}
		}
	})
}

func (pod *pod) settleGate() error {
	listeners, err := pod.ns.Listeners()
	listeners = slices.DeleteFunc(listeners, func(s netns.Socket) bool { return s.Protocol != netns.TCP || s.Local.Port() != wellknown.OutboundPort })
	pod.mu.Lock()
	defer pod.mu.Unlock()
	switch {
	case !pod.wantsGate():
		return nil
	case err != nil:
		return fmt.Errorf("looking for another proxy: %w", err)
	case len(listeners) > 1:
		pod.gate.release()
		return errSharedListener
	case pod.gate.isOpen():
		return nil
	}
	return pod.bindQueues()
}

func (g *gate) isOpen() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.fd != noSocket
}

// change runs f on the home loop, with the lock.
func (g *gate) change(f func()) {
	g.home.Call(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		f()
	})
}

// open takes over fd, and the SYNs that a predecessor held in it.
func (g *gate) open(fd int, inherited []*heldSYN) (err error) {
	err = errPodStopped
	g.change(func() {
		g.shut()
		if err = g.home.Watch(fd, g); err != nil {
			return
		}
		g.fd = fd
		for _, h := range inherited {
			g.add(h)
		}
	})
	if err != nil {
		unix.Close(fd)
	}
	return err
}

// release lets every SYN through and holds no more. Their set-ups go on, as those of accepted connections.
func (g *gate) release() {
	g.change(func() {
		for _, h := range g.held {
			if h.state == synWaiting || h.state == synDue {
				g.letThrough(h)
			}
		}
		for more := true; more; {
			var syns []nfqueue.SYN
			syns, more = g.read()
			for _, syn := range syns {
				syn.Accept(g.fd)
			}
		}
		g.shut()
	})
}

// close drops the SYNs. Their clients send them again, to whatever is there by then.
func (g *gate) close() {
	g.change(func() {
		for _, h := range g.held {
			g.abandon(h)
		}
		g.shut()
	})
}

func (g *gate) abandon(h *heldSYN) {
	if h.caller == nil && h.fd != noSocket {
		unix.Close(h.fd)
	}
	g.end(h, silence)
}

// expects reports whether the socket of a SYN is still to come.
func (g *gate) expects() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.held) > 0
}
