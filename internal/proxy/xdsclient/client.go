// Package xdsclient keeps a mesh.Store up to date from a delta xDS server.
// While the server is away the store keeps what it has, and the next stream resumes from there.
package xdsclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = 5 * time.Second
	// resumeBudget keeps the list of held versions inside the 4 MiB that istiod accepts by default.
	resumeBudget = 4<<20 - 64<<10
)

// Trust is the proxy's certificate store, which control can ask to catch up with a root rotation.
type Trust interface {
	Adopt(ctx context.Context, address, generation string) error
}

// Options configure a Client.
type Options struct {
	Conn controlconn.Options

	PodName, PodNamespace, InstanceIP, NodeName string
	// Metadata is added to the node's. Its values are those of decoded JSON.
	Metadata map[string]any

	Trust      Trust
	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// Client is the proxy's end of the xDS stream.
type Client struct {
	Options
	node  *corev3.Node
	store *mesh.Store

	terminations, messages, bytes *prometheus.CounterVec

	ready     chan struct{}
	markReady func()
	connected atomic.Bool

	// Only Run uses these.
	missing map[string]bool // the types that readiness waits for
	budget  int
}

// New returns a client that writes to store.
func New(o Options, store *mesh.Store) (*Client, error) {
	if err := o.Conn.Check(); err != nil {
		return nil, fmt.Errorf("XDS_ADDRESS: %w", err)
	}
	node, err := newNode(o)
	if err != nil {
		return nil, err
	}
	counter := func(name, help, label string) *prometheus.CounterVec {
		return promauto.With(o.Registerer).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
	}
	o.Log = cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	c := &Client{
		Options: o,
		node:    node,
		store:   store,

		terminations: counter("istio_xds_connection_terminations_total", "Streams to the xDS server that have ended.", "reason"),
		messages:     counter("istio_xds_message_total", "Responses from the xDS server.", "url"),
		bytes:        counter("istio_xds_message_bytes_total", "Size of the responses from the xDS server.", "url"),

		ready:   make(chan struct{}),
		missing: map[string]bool{xds.AddressType: true, xds.AuthorizationType: true},
		budget:  resumeBudget,
	}
	c.markReady = sync.OnceFunc(func() { close(c.ready) })
	return c, nil
}

func newNode(o Options) (*corev3.Node, error) {
	ip := cmp.Or(o.InstanceIP, "1.1.1.1") // a label, never dialled: istiod needs some IP here
	fields := map[string]any{"NAME": o.PodName, "NAMESPACE": o.PodNamespace, "INSTANCE_IPS": ip, "NODE_NAME": o.NodeName}
	maps.Copy(fields, o.Metadata)
	fields[xds.ExtensionsKey] = "1"
	metadata, err := structpb.NewStruct(fields)
	if err != nil {
		return nil, fmt.Errorf("node metadata: %w", err)
	}
	id := fmt.Sprintf("ztunnel~%s~%s.%s~%[3]s.svc.cluster.local", ip, o.PodName, o.PodNamespace)
	return &corev3.Node{Id: id, Metadata: metadata}, nil
}

// Ready returns a channel that is closed once the store has held the whole mesh.
func (c *Client) Ready() <-chan struct{} { return c.ready }

// Connected reports whether a stream is open, and the server has answered on it.
func (c *Client) Connected() bool { return c.connected.Load() }

// Run keeps a stream open until ctx ends.
func (c *Client) Run(ctx context.Context) error {
	backoff := pace.Backoff{First: minBackoff, Max: maxBackoff, Jitter: 0.5}
	for {
		start := time.Now()
		s := &session{Client: c}
		err := s.run(ctx)
		c.connected.Store(false)
		if ctx.Err() != nil {
			return nil
		}
		if s.answered && time.Since(start) > time.Second {
			backoff.Reset()
		}
		if status.Code(err) == codes.ResourceExhausted && !s.synced {
			c.budget /= 2 // the server may accept less than istiod's default
		}
		reason, level := classify(err, s.answered)
		c.terminations.WithLabelValues(reason).Inc()
		wait := backoff.Next()
		c.Log.Log(ctx, level, "xDS stream ended; serving the last known state", "address", c.Conn.Address, "error", err, "retry", wait.Round(time.Millisecond))
		if !pace.Sleep(ctx, wait) {
			return nil
		}
	}
}

func classify(err error, answered bool) (reason string, level slog.Level) {
	switch code := status.Code(err); {
	case errors.Is(err, io.EOF):
		return "Complete", slog.LevelInfo
	case answered && (code == codes.Unavailable || code == codes.Canceled):
		return "Reconnect", slog.LevelInfo
	case code == codes.Unavailable:
		return "ConnectionError", slog.LevelWarn
	}
	return "Error", slog.LevelWarn
}
