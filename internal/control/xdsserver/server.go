// Package xdsserver serves workloads, services and policies over delta xDS.
//
// A change takes these steps:
//
//  1. Update marshals it, once, and stages it.
//  2. Run waits for a quiet moment, then commits all that is staged to the resource tables and wakes the streams.
//  3. Each stream's goroutine reads what changed since its own place in the tables, and sends those shared bytes.
//
// A stream has no queue, only that place. So a slow proxy holds back nobody, and catches up in one push.
package xdsserver

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	maxProxies     = 20_000
	maxRequestSize = 16 << 20 // a resume request lists every resource that the proxy holds
	maxUnreadSize  = 64 << 10
	// stallTimeout ends a stream that leaves a push unanswered, or sends no first request.
	stallTimeout = 2 * time.Minute
	// A proxy that connects costs memory in proportion to the mesh, and all connect at once when a replica dies.
	// So only maxStarting get their first push at a time. One that is slow loses its turn after startingTime.
	maxStarting  = 32
	startingTime = 2 * time.Second
	// A push starts after debounce without a change, or maxDebounce after the first.
	debounce, maxDebounce = 50 * time.Millisecond, 500 * time.Millisecond
)

// Type is a kind of resource.
type Type int

const (
	// Address is a workload or a service.
	Address Type = iota
	// Authorization is a policy.
	Authorization
	typeCount
)

// URL returns the type's name on the wire.
func (t Type) URL() string {
	return [typeCount]string{xds.AddressType, xds.AuthorizationType}[t]
}

// Change adds, replaces or removes one resource.
type Change struct {
	Type Type
	Name string
	// Message is the resource, or nil, typed or not, to remove it. It is not retained.
	Message proto.Message
}

// Options configure a Server.
type Options struct {
	// Authenticate returns the caller of a stream, or a gRPC status. If it is nil anyone may connect.
	Authenticate func(context.Context) (authn.Caller, error)
	// Admit, if set, is called before a proxy is served, with a context that ends with its stream. An error refuses it.
	Admit func(context.Context, Proxy) error

	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// Server is the aggregated discovery service.
type Server struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	options Options
	log     *slog.Logger
	metrics metrics

	stageMu sync.Mutex // taken before mu
	staged  [typeCount]map[string]*resource
	dirty   pace.Signal

	synced   atomic.Bool
	starting chan struct{}

	mu         sync.RWMutex
	tables     [typeCount]*table
	generation string
	streams    map[*stream]struct{}
}

// New returns a server that answers nobody until MarkSynced.
func New(o Options) *Server {
	s := &Server{
		options:  o,
		log:      cmp.Or(o.Log, slog.New(slog.DiscardHandler)),
		dirty:    pace.NewSignal(),
		starting: make(chan struct{}, maxStarting),
		streams:  map[*stream]struct{}{},
	}
	for t := range typeCount {
		s.tables[t], s.staged[t] = newTable(), map[string]*resource{}
	}
	s.metrics = newMetrics(s, o.Registerer)
	return s
}

// GRPCOptions returns the options that the gRPC server given to Register must have.
func GRPCOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(grpcproto.Name)}),
		grpc.MaxRecvMsgSize(maxRequestSize),
		// These bound what a caller can make a stream hold before it is authenticated. The window
		// opens further when a handler asks for a larger message.
		grpc.MaxHeaderListSize(maxUnreadSize),
		grpc.StaticStreamWindowSize(maxUnreadSize),
		grpc.StaticConnWindowSize(1 << 20),
		grpc.MaxConcurrentStreams(100),
		grpc.ConnectionTimeout(20 * time.Second),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 15 * time.Second, PermitWithoutStream: true}),
		// The age limit spreads proxies over new replicas, and makes each prove again who it is.
		grpc.KeepaliveParams(keepalive.ServerParameters{
			Time: 30 * time.Second, Timeout: 10 * time.Second,
			MaxConnectionAge: 30 * time.Minute, MaxConnectionAgeGrace: 2 * time.Minute,
		}),
	}
}

// Register adds the service to a server made with GRPCOptions.
func (s *Server) Register(g *grpc.Server) {
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(g, s)
}

// Update stages changes, which go out in one push. A change that cannot be marshalled is skipped and returned.
func (s *Server) Update(changes ...Change) error {
	var firstErr error
	resources := make([]*resource, len(changes))
	for i, c := range changes {
		r, err := newResource(c)
		if err != nil && firstErr == nil {
			firstErr = fmt.Errorf("marshal %s: %w", c.Name, err)
		}
		resources[i] = r
	}
	s.stageMu.Lock()
	for i, r := range resources {
		if r != nil {
			s.staged[changes[i].Type][r.name] = r
		}
	}
	s.stageMu.Unlock()
	s.dirty.Raise()
	return firstErr
}

// MarkSynced says that the updates so far describe the whole mesh.
// Answering earlier would tell a reconnecting proxy to drop what is merely not loaded yet.
func (s *Server) MarkSynced() {
	s.commit()
	s.synced.Store(true)
}

// SetGeneration tells ambientd's proxies the state of the CA. See xds.TrustType.
func (s *Server) SetGeneration(generation string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.generation = generation
	for st := range s.streams {
		st.wake.Raise()
	}
}

// Run pushes staged changes until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.dirty:
		}
		deadline := time.After(maxDebounce)
		for waiting := true; waiting; {
			select {
			case <-ctx.Done():
				return nil
			case <-s.dirty:
			case <-time.After(debounce):
				waiting = false
			case <-deadline:
				waiting = false
			}
		}
		s.commit()
	}
}

func (s *Server) commit() {
	s.stageMu.Lock()
	defer s.stageMu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := false
	for t, table := range s.tables {
		changed = table.apply(s.staged[t]) || changed
		s.staged[t] = map[string]*resource{}
		oldest := table.revision
		for st := range s.streams {
			if place, subscribed := st.place(Type(t)); subscribed {
				oldest = min(oldest, place)
			}
		}
		table.forgetRemovals(oldest)
	}
	if changed {
		for st := range s.streams {
			st.wake.Raise()
		}
	}
}
