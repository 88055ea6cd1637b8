package dns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/netns"
)

const (
	// The limits are for each pod, so that one pod cannot starve another.
	maxWaitingQueries = 512
	maxTCPClients     = 128

	// syncWait is shorter than a stub resolver's usual five seconds.
	syncWait = 2 * time.Second
	// turnSize is how many reads a socket gets before others have a turn.
	turnSize = 32
)

// Pod is a network namespace whose DNS is captured.
type Pod struct {
	UID, Namespace, Name string
	// Workload returns the pod's record, or nil. It must not block.
	Workload func() *mesh.Workload
	// Lookups is told the addresses that servers give the pod.
	Lookups *Lookups
	// NS is where upstream sockets are made. The caller keeps it.
	NS *netns.NS
	// Tunnel, if set, connects to a server that the proxy must carry or judge. For any other it returns two nils.
	Tunnel func(ctx context.Context, client, server netip.AddrPort) (*os.File, error)
	// Mark exempts upstream sockets from capture. 0 sets none.
	Mark int
	// Sockets are bound UDP sockets and TCP listeners, all non-blocking, as
	// from Listen. Attach takes them over, and closes them on an error.
	Sockets []int
}

// Attachment is a pod that a Server is serving.
type Attachment struct {
	server  *Server
	pod     Pod
	sockets []*socket

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	closed  sync.Once

	waiting, tcpClients atomic.Int32
	sources             map[source]bool // guarded by metrics.mu
}

// socket is one of a pod's sockets. Its methods run on the server's loop.
type socket struct {
	*Attachment
	fd      int
	local   netip.AddrPort
	tcp     bool
	queued  bool
	stopped bool
	retry   loop.Timer
}

// Attach starts serving a pod. It waits for Run to have started.
func (s *Server) Attach(pod Pod) (*Attachment, error) {
	a := &Attachment{server: s, pod: pod, sources: map[source]bool{}}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	err := errors.New("the DNS proxy has stopped")
	s.loop.Call(func() { err = a.watch() })
	if err != nil {
		a.Close()
		return nil, fmt.Errorf("serving DNS for %s: %w", a, err)
	}
	return a, nil
}

func (a *Attachment) watch() error {
	for _, fd := range a.pod.Sockets {
		kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
		if err != nil {
			return err
		}
		s := &socket{Attachment: a, fd: fd, local: sock.LocalAddress(fd), tcp: kind == unix.SOCK_STREAM}
		s.retry.Fire = s.Turn
		if err := a.server.loop.Watch(fd, s); err != nil {
			return err
		}
		a.sockets = append(a.sockets, s)
	}
	return nil
}

// String returns the pod's namespace/name.
func (a *Attachment) String() string { return a.pod.Namespace + "/" + a.pod.Name }

// Close stops serving the pod at once, and closes its sockets.
func (a *Attachment) Close() {
	a.cancel()
	a.Drain(a.ctx)
}

// Drain takes no more queries, lets those in progress finish until ctx ends,
// and closes the pod's sockets. Another process that holds them carries on.
func (a *Attachment) Drain(ctx context.Context) {
	defer context.AfterFunc(ctx, a.cancel)()
	a.closed.Do(func() {
		a.server.loop.Call(func() {
			for _, s := range a.sockets {
				s.stopped = true
				a.server.loop.Stop(&s.retry)
				a.server.loop.Unwatch(s.fd)
			}
		})
		a.workers.Wait()
		a.cancel()
		rawfd.CloseAll(a.pod.Sockets)
		a.server.metrics.forget(a)
	})
}

// Ready implements loop.Handler.
func (s *socket) Ready(uint32) {
	if !s.queued {
		s.Turn()
	}
}

// Turn implements loop.Task.
func (s *socket) Turn() {
	s.queued = false
	if s.stopped {
		return
	}
	next := s.receive
	if s.tcp {
		next = s.accept
	}
	for range turnSize {
		switch err := next(); {
		case err == nil, errors.Is(err, unix.EINTR), errors.Is(err, unix.ECONNABORTED):
		case errors.Is(err, unix.EAGAIN):
			return
		default:
			// Such as a lack of descriptors, whose end brings no event.
			s.server.warn("cannot take a DNS query", s.String(), err)
			s.server.loop.Start(&s.retry, 100*time.Millisecond)
			return
		}
	}
	s.queued = true
	s.server.loop.Later(s)
}

// spawn runs work unless count is at its limit.
func (a *Attachment) spawn(count *atomic.Int32, limit int32, work func()) bool {
	if count.Add(1) > limit {
		count.Add(-1)
		a.server.warn("refusing a DNS query", a.String(), fmt.Errorf("the pod has %d in progress", limit))
		return false
	}
	a.workers.Go(func() {
		defer count.Add(-1)
		work()
	})
	return true
}

func (a *Attachment) awaitSync(q query) {
	if q.asksForAddress() && !a.server.synced() {
		select {
		case <-a.server.opts.Synced:
		case <-a.ctx.Done():
		case <-time.After(syncWait):
		}
	}
}

// answer counts a query, and returns the mesh's reply. If that is nil, the query is to be forwarded.
func (a *Attachment) answer(q query) ([]byte, forwardedQuery) {
	opts := &a.server.opts
	c, w := client{a.pod.Namespace, opts.Network}, a.pod.Workload()
	if w != nil {
		c.network = w.Network
	}
	l := a.server.metrics.count(a, w, q)
	v := opts.answer(opts.Store.Snapshot(), c, q)
	if v.final() != nil {
		a.log(q, "success", nil)
	}
	return v.final(), forwardedQuery{q, v, l, time.Now()}
}

func (a *Attachment) log(q query, result string, err error) {
	log := a.server.opts.Log
	if q.msg == nil || !log.Enabled(a.ctx, slog.LevelDebug) {
		return
	}
	if err != nil {
		log = log.With("error", err)
	}
	log.Debug("query", "src.workload", a.pod.Name, "src.namespace", a.pod.Namespace,
		"query", dns.Type(q.msg.Question[0].Qtype).String(), "domain", q.msg.Question[0].Name, "result", result)
}
