// Package admin serves the proxy's HTTP ports: the admin interface that
// istioctl reads, metrics, and the health checks.
package admin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

const (
	// maxConnections keeps the open ports from using up the proxy's descriptors.
	maxConnections = 64
	maxHeaderBytes = 16 << 10
	readTimeout    = 10 * time.Second
	// writeTimeout does not cut a profile short, because pprof extends it.
	writeTimeout = 60 * time.Second
	idleTimeout  = 90 * time.Second
	liveTimeout  = 5 * time.Second
	shutdownWait = time.Second
)

// Options connect the server to the rest of the proxy. The functions are
// called on the server's goroutines. All fields are needed.
type Options struct {
	Config  *env.Config
	Store   *mesh.Store
	Logs    *telemetry.Logs
	Traffic *telemetry.Traffic
	Flows   *flows.Table
	// Registry has the metrics that are not Traffic's.
	Registry prometheus.Gatherer

	Certificates func() []dump.Identity
	// Pods returns the proxy's pods by UID, in a new map.
	Pods         func() map[string]dump.Pod
	Disconnected func() dump.Disconnected
	// Pending names what readiness is waiting for.
	Pending func() []string
	// Live returns an error if the proxy needs a restart. It gives up when ctx ends.
	Live func(ctx context.Context) error
	// Quit starts the drain and returns.
	Quit func()
}

// Listeners are the sockets to serve.
type Listeners struct {
	// Admin listeners must be on loopback, because they need no credentials.
	Admin           []net.Listener
	Metrics, Health net.Listener
}

// Server serves the three ports.
type Server struct {
	opts Options
	log  *slog.Logger
}

// New returns a server that is not yet serving.
func New(opts Options) *Server { return &Server{opts: opts, log: opts.Logs.Logger("admin")} }

// Run serves until ctx ends or a listener fails. It closes the listeners.
func (s *Server) Run(ctx context.Context, l Listeners) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.serve(ctx, l.Metrics, s.metricsHandler()) })
	group.Go(func() error { return s.serve(ctx, l.Health, s.healthHandler()) })
	admin := s.adminHandler()
	for _, listener := range l.Admin {
		group.Go(func() error {
			if address, ok := listener.Addr().(*net.TCPAddr); !ok || !address.IP.IsLoopback() {
				listener.Close()
				return fmt.Errorf("the admin interface must be on loopback, not %s", listener.Addr())
			}
			return s.serve(ctx, listener, admin)
		})
	}
	return group.Wait()
}

func (s *Server) serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: readTimeout,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	defer server.Close()
	served := make(chan error, 1)
	go func() { served <- server.Serve(netutil.LimitListener(listener, maxConnections)) }()
	select {
	case err := <-served:
		return fmt.Errorf("serving %s: %w", listener.Addr(), err)
	case <-ctx.Done():
	}
	// The request that asked for this exit may still need its answer.
	wait, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownWait)
	defer cancel()
	err := server.Shutdown(wait)
	<-served
	if errors.Is(err, context.DeadlineExceeded) {
		return nil
	}
	return err
}
