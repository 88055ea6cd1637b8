package ztunnelapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// maxConns bounds the proxies, and the peers that have yet to say hello.
const maxConns = 32

var (
	// ErrNoProxy means that no proxy is connected. The pod is sent to the next
	// one that connects.
	ErrNoProxy = errors.New("no proxy is connected to the node agent")

	errUnknownPod = errors.New("the pod has not been added, or was deleted")
	errInFlight   = errors.New("the proxy has not acknowledged the pod yet")
	errStopped    = errors.New("the ZDS server has stopped")
)

// RefusedError is a proxy's answer that it cannot serve a pod, most often
// because the pod already uses one of the proxy's ports.
type RefusedError struct {
	// Reason is the proxy's own text.
	Reason string
}

func (e *RefusedError) Error() string { return "the proxy refused the pod: " + e.Reason }

// ServerConfig configures a [Server]. The zero value works.
type ServerConfig struct {
	// Path is the socket file. The default is [DefaultSocket].
	Path string
	// Timeout is how long a proxy has for its hello and for each
	// acknowledgement before it is disconnected. The default is 5 seconds.
	Timeout time.Duration
	// OnChange, if set, is called when a proxy has finished its snapshot, has
	// caught up with what it missed, or has left. It must not block.
	OnChange func()
	Logger   *slog.Logger
}

// Server is the agent's end of ZDS. It holds the table of pods that should be
// served, and keeps every connected proxy in step with it. Its methods may be
// called concurrently.
type Server struct {
	config ServerConfig

	// mu guards what follows and every proxy's state. It is never held while
	// waiting for a proxy.
	mu       sync.Mutex
	pods     map[string]*pod
	proxies  []*proxy // oldest first
	revision uint64
	changed  sync.Cond // broadcast whenever a waiter should look again
	stopped  bool
}

// pod is one row of the table. It is replaced, never changed.
type pod struct {
	workload Workload
	netns    *os.File // nil if the pod is only kept
	identity fs.FileInfo
	revision uint64
}

// NewServer returns a Server with no pods. It opens nothing until Run.
func NewServer(config ServerConfig) *Server {
	config.Path = cmp.Or(config.Path, DefaultSocket)
	config.Timeout = cmp.Or(config.Timeout, 5*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if config.OnChange == nil {
		config.OnChange = func() {}
	}
	s := &Server{config: config, pods: map[string]*pod{}}
	s.changed.L = &s.mu
	return s
}

// Run accepts proxies until ctx ends. A proxy stops serving every pod that its
// snapshot lacks, so Add or Keep all captured pods before calling Run.
func (s *Server) Run(ctx context.Context) error {
	socket := nodesock.Server{
		Network: network, Path: s.config.Path, MaxConns: maxConns,
		Handle: s.serve, Logger: s.config.Logger,
	}
	err := socket.Run(ctx)

	s.mu.Lock()
	defer s.mu.Unlock()
	for uid := range s.pods {
		s.forget(uid)
	}
	s.stopped = true
	s.changed.Broadcast()
	return err
}

// Add records a pod and waits until the newest proxy serves it. If that proxy
// fails meanwhile, the one before it is asked. Adding a pod again sends it again.
//
// The pod stays in the table until Delete even if the result is [ErrNoProxy], a
// [RefusedError] or the context's error. The caller keeps netns.
func (s *Server) Add(ctx context.Context, w Workload, netns interface{ Fd() uintptr }) error {
	if w.UID == "" {
		return errors.New("the pod has no UID")
	}
	if _, err := encode(addRequest(w)); err != nil {
		return fmt.Errorf("describing the pod to the proxy: %w", err)
	}
	file, err := duplicate(netns)
	if err != nil {
		return err
	}
	identity, err := file.Stat()
	if err != nil {
		file.Close()
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		file.Close()
		return errStopped
	}
	s.forget(w.UID)
	s.revision++
	revision := s.revision
	s.pods[w.UID] = &pod{workload: w, netns: file, identity: identity, revision: revision}
	for _, p := range s.proxies {
		p.review(w.UID)
	}
	for {
		if err := s.served(w.UID, revision); !errors.Is(err, errInFlight) {
			return err
		}
		if err := pace.Wait(ctx, &s.changed); err != nil {
			return fmt.Errorf("waiting for the proxy to accept the pod: %w", err)
		}
	}
}

// Keep records a captured pod whose namespace cannot be found. A proxy that
// serves the pod goes on doing so; no other starts to. Keep does nothing to a
// pod that was added.
func (s *Server) Keep(uid string) {
	if _, err := encode(keepRequest(uid)); err != nil {
		s.config.Logger.Error("cannot keep a pod", "uid", uid, "error", err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pods[uid] != nil {
		return
	}
	s.pods[uid] = &pod{workload: Workload{UID: uid}}
	for _, p := range s.proxies {
		p.amendSnapshot(uid)
	}
}

// Delete forgets a pod, and waits until every proxy has dropped it or has been
// disconnected. The proxies are told even if ctx ends first.
func (s *Server) Delete(ctx context.Context, uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forget(uid)
	for _, p := range s.proxies {
		if p.holds(uid) {
			p.amendSnapshot(uid)
			p.review(uid)
		}
	}
	s.changed.Broadcast()
	for s.pods[uid] == nil && slices.ContainsFunc(s.proxies, func(p *proxy) bool { return p.holds(uid) }) {
		if err := pace.Wait(ctx, &s.changed); err != nil {
			return fmt.Errorf("waiting for the proxy to drop the pod: %w", err)
		}
	}
	return nil
}

// Served returns nil if the newest proxy has accepted the pod's present
// namespace, and otherwise the reason. It asks the proxy nothing.
func (s *Server) Served(uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.served(uid, 0)
}

// Proxies returns how many proxies are connected and have said hello.
func (s *Server) Proxies() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.proxies)
}

// Synced reports whether a connected proxy has acknowledged a whole snapshot.
func (s *Server) Synced() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.proxies, func(p *proxy) bool { return p.synced })
}

// WaitForProxy returns nil once a proxy is connected.
func (s *Server) WaitForProxy(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.proxies) == 0 {
		if s.stopped {
			return errStopped
		}
		if err := pace.Wait(ctx, &s.changed); err != nil {
			return fmt.Errorf("%w: %w", ErrNoProxy, err)
		}
	}
	return nil
}

// Healthy returns an error once the server can no longer take a proxy. It needs
// the lock that snapshots need, so a liveness probe that calls it also fails if
// they are stuck.
func (s *Server) Healthy() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return errStopped
	}
	return nil
}

// served gives the newest proxy's answer about a pod, if that answer is to the
// given revision or a later one.
func (s *Server) served(uid string, revision uint64) error {
	want := s.pods[uid]
	switch {
	case want == nil || want.netns == nil:
		return errUnknownPod
	case len(s.proxies) == 0:
		return ErrNoProxy
	}
	got := s.newest().held[uid]
	if got.pod == nil || got.pod.revision < revision || !os.SameFile(got.pod.identity, want.identity) {
		return errInFlight
	}
	if got.refusal != "" {
		return &RefusedError{Reason: got.refusal}
	}
	return nil
}

func (s *Server) newest() *proxy { return s.proxies[len(s.proxies)-1] }

func (s *Server) forget(uid string) {
	if old := s.pods[uid]; old != nil && old.netns != nil {
		old.netns.Close()
	}
	delete(s.pods, uid)
}
