// Package control is the layer-4 control plane. Every replica watches the
// cluster, translates it and serves xDS and certificates from its own memory, so
// it keeps serving while the API server is away. One replica, elected through a
// Lease, also does the writing: the root and its ConfigMaps, addresses for
// ServiceEntries, and status.
package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
)

// Server is one replica.
type Server struct {
	log      *slog.Logger
	registry *prometheus.Registry
	cluster  *kube.Client
	port     *TLSPort
	feed     *feed
	elector  *elector
	roots    *rootPublisher
	status   *statusWriter
}

// New wires a replica, and starts nothing.
func New(o Options) (*Server, error) {
	if err := o.complete(); err != nil {
		return nil, err
	}
	s := &Server{log: o.Log, registry: prometheus.NewRegistry()}
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	var err error
	if s.cluster, err = kube.New(o.Cluster); err != nil {
		return nil, err
	}
	m := newMetrics(s.registry, s.cluster)
	s.feed = newFeed(s.cluster, o.Mesh, m)
	if s.port, err = NewTLSPort(o, s.cluster, s.feed.runsOn, s.registry); err != nil {
		return nil, err
	}
	s.elector = &elector{cluster: s.cluster, namespace: o.Mesh.SystemNamespace, name: o.Name, leading: m.leader, log: o.Log}
	s.roots = newRootPublisher(s.port, s.feed, m)
	s.status = &statusWriter{cluster: s.cluster, feed: s.feed, mesh: o.Mesh, metrics: m, log: o.Log}
	return s, nil
}

// Run serves xDS and certificates on grpcListener, and health and metrics on
// httpListener, until ctx ends. It closes both.
func (s *Server) Run(ctx context.Context, grpcListener, httpListener net.Listener) error {
	defer grpcListener.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.cluster.Run(ctx) })
	group.Go(func() error { return s.port.Run(ctx, grpcListener) })
	group.Go(func() error { return s.serveHTTP(ctx, httpListener) })
	group.Go(func() error {
		// Half a cluster is never served or acted on: the missing half may be its policies.
		if s.cluster.WaitForSync(ctx) != nil {
			return nil
		}
		group.Go(func() error { s.feed.run(ctx, s.port.XDS(), s.log); return nil })
		group.Go(func() error { s.status.observe(ctx); return nil })
		if s.cluster.Manifests() {
			// One machine has one replica, which must not wait out the lease of its last life.
			s.elector.leading.Set(1)
			return s.lead(ctx)
		}
		return s.elector.run(ctx, s.lead)
	})
	s.log.Info("control is starting", "xds", grpcListener.Addr().String(), "http", httpListener.Addr().String())
	if err := group.Wait(); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

func (s *Server) lead(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.port.Lead(ctx) })
	group.Go(func() error { reconcile(ctx, s.port.rootsChanged, s.roots.pass); return nil })
	group.Go(func() error { s.status.write(ctx); return nil })
	return group.Wait()
}

func (s *Server) serveHTTP(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if s.feed.stuck() {
			http.Error(w, "translation is stuck", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		// A lost API server is no reason to fail: it would take every replica out of the Service at once.
		switch {
		case !s.feed.serving.Load():
			http.Error(w, "the cluster's objects have not all been read yet", http.StatusServiceUnavailable)
		case !s.port.Ready():
			http.Error(w, "there is no certificate to serve with yet", http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	mux.Handle("GET /debug/proxies", debugPage(s.port.XDS().Proxies))
	mux.Handle("GET /debug/ca", debugPage(s.port.Status))
	mux.Handle("GET /debug/settings", debugPage(func() translate.Options { return s.status.mesh }))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serving health and metrics: %w", err)
	}
	return nil
}

func debugPage[T any](content func() T) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// This port has no authentication, and any pod can reach it.
		if peer, err := netip.ParseAddrPort(r.RemoteAddr); err != nil || !peer.Addr().IsLoopback() {
			http.Error(w, "this page is served on loopback only; use kubectl port-forward", http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(content()) // Only the client can fail.
	}
}
