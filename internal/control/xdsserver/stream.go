package xdsserver

import (
	"context"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	maxErrorLength = 1024
	maxDemanded    = 10_000
)

type grpcStream = discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer

// stream is one connected proxy.
type stream struct {
	proxy Proxy
	grpc  grpcStream
	wake  pace.Signal
	// started gives up the stream's turn among those that are starting.
	started func()

	mu              sync.Mutex // taken after Server.mu
	types           [typeCount]subscription
	sentGeneration  string
	ackedGeneration string
}

type subscription struct {
	requested bool
	held      map[string]string // from the first request, until it is answered
	demanded  []string          // names that an on-demand client waits for

	answered bool
	sent     uint64 // the stream's place in the table
	acked    bool
	ackedAt  uint64
	waiting  time.Time // since when an answer is owed, or zero
	refusal  string    // the reason of the last NACK
}

func (st *stream) place(t Type) (revision uint64, subscribed bool) {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.types[t].sent, st.types[t].answered
}

// DeltaAggregatedResources serves one proxy.
func (s *Server) DeltaAggregatedResources(g grpcStream) error {
	var caller authn.Caller
	if s.options.Authenticate != nil {
		var err error
		if caller, err = s.options.Authenticate(g.Context()); err != nil {
			s.metrics.refused.Inc()
			return err
		}
	}
	if !s.synced.Load() {
		return status.Error(codes.Unavailable, "control has not loaded the mesh yet")
	}

	select {
	case s.starting <- struct{}{}:
	case <-g.Context().Done():
		return nil
	}
	st := &stream{grpc: g, wake: pace.NewSignal(), started: sync.OnceFunc(func() { <-s.starting })}
	defer st.started()
	defer time.AfterFunc(startingTime, st.started).Stop()

	// Only the return of this method unblocks a Recv or a Send, so it cannot wait for these two goroutines.
	ended := make(chan error, 2)
	admitted := make(chan struct{})
	go func() { ended <- s.receive(st, caller, admitted) }()
	select {
	case <-admitted:
	case err := <-ended:
		return err
	case <-time.After(stallTimeout):
		return status.Error(codes.DeadlineExceeded, "no request arrived")
	}
	if err := s.add(st); err != nil {
		return err
	}
	defer s.remove(st)
	go func() { ended <- s.push(st) }()

	check := time.NewTicker(stallTimeout / 4)
	defer check.Stop()
	for {
		select {
		case err := <-ended:
			return err
		case <-check.C:
			if st.stalled() {
				s.log.Warn("dropping a proxy that does not answer pushes", "proxy", st.proxy.ID)
				return status.Errorf(codes.DeadlineExceeded, "a push went unanswered for %v", stallTimeout)
			}
		}
	}
}

func (s *Server) add(st *stream) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.streams) >= maxProxies {
		return status.Errorf(codes.ResourceExhausted, "this replica already serves %d proxies", maxProxies)
	}
	s.streams[st] = struct{}{}
	s.log.Debug("proxy connected", "proxy", st.proxy.ID, "node", st.proxy.Node)
	return nil
}

func (s *Server) remove(st *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.streams, st)
	s.log.Debug("proxy disconnected", "proxy", st.proxy.ID)
}

func (st *stream) stalled() bool {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, sub := range st.types {
		if !sub.waiting.IsZero() && time.Since(sub.waiting) > stallTimeout {
			return true
		}
	}
	return false
}

func (s *Server) receive(st *stream, caller authn.Caller, admitted chan<- struct{}) error {
	for first := true; ; first = false {
		req, err := st.grpc.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if first {
			if st.proxy, err = s.admit(st.grpc.Context(), req, caller); err != nil {
				s.metrics.refused.Inc()
				return err
			}
			close(admitted)
		}
		if err := s.handle(st, req); err != nil {
			return err
		}
	}
}

func (s *Server) admit(ctx context.Context, req *discoveryv3.DeltaDiscoveryRequest, caller authn.Caller) (Proxy, error) {
	proxy, err := newProxy(req.GetNode(), caller)
	if err == nil && s.options.Admit != nil {
		err = s.options.Admit(ctx, proxy)
	}
	return proxy, err
}

func (s *Server) handle(st *stream, req *discoveryv3.DeltaDiscoveryRequest) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	var sub *subscription
	switch req.GetTypeUrl() {
	case xds.AddressType:
		sub = &st.types[Address]
	case xds.AuthorizationType:
		sub = &st.types[Authorization]
	case xds.TrustType:
		st.ackedGeneration = clip(req.GetResponseNonce())
		return nil
	default:
		return status.Errorf(codes.InvalidArgument, "type %q is not served: this control plane configures node proxies only", clip(req.GetTypeUrl()))
	}
	if !sub.requested {
		sub.requested, sub.held = true, req.GetInitialResourceVersions()
		st.wake.Raise()
		return nil
	}
	if names := req.GetResourceNamesSubscribe(); len(names) > 0 {
		sub.demanded = append(sub.demanded, names...)
		if len(sub.demanded) > maxDemanded {
			return status.Errorf(codes.ResourceExhausted, "more than %d names are asked for at once", maxDemanded)
		}
		st.wake.Raise()
	}
	if req.GetResponseNonce() == "" {
		return nil
	}
	if detail := req.GetErrorDetail(); detail != nil {
		sub.refusal = clip(detail.GetMessage())
		s.metrics.nacks.Inc()
		s.log.Warn("a proxy refused resources", "proxy", st.proxy.ID, "type", req.GetTypeUrl(), "reason", sub.refusal)
	}
	if !sub.waiting.IsZero() {
		sub.waiting = time.Now()
	}
	// The nonce of a partial response does not parse.
	if revision, err := strconv.ParseUint(req.GetResponseNonce(), 10, 64); err == nil && sub.answered && revision <= sub.sent {
		sub.acked, sub.ackedAt = true, revision
		if revision == sub.sent {
			sub.waiting = time.Time{}
		}
		if st.types[Address].acked {
			st.started()
		}
	}
	return nil
}

func clip(s string) string {
	return strings.Clone(strings.ToValidUTF8(s[:min(len(s), maxErrorLength)], ""))
}
