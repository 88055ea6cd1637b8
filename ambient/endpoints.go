package ambient

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
)

const (
	maxHTTPConnections = 64
	maxStatusClients   = 2
	clientTimeout      = 10 * time.Second
)

// serveStatus gives the report on pods to root alone.
func (s *Server) serveStatus(ctx context.Context) error {
	socket := nodesock.Server{
		Network: "unix", Path: s.args.StatusSocket, MaxConns: maxStatusClients, Logger: s.args.Logger,
		Handle: func(_ context.Context, conn *net.UnixConn) {
			report := s.Status()
			_ = conn.SetDeadline(time.Now().Add(clientTimeout))
			_ = json.NewEncoder(conn).Encode(report)
		},
	}
	return socket.Run(ctx)
}

// serveHTTP serves only health and metrics, since the port is open to the node and beyond.
func (s *Server) serveHTTP(ctx context.Context) error {
	listener, err := s.listenHTTP(ctx)
	if err != nil {
		return fmt.Errorf("serve health and metrics: %w", err)
	}
	server := &http.Server{Handler: s.httpHandler(), ReadTimeout: clientTimeout, WriteTimeout: clientTimeout, MaxHeaderBytes: 16 << 10}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.Serve(netutil.LimitListener(listener, maxHTTPConnections))
}

func (s *Server) httpHandler() http.Handler {
	probe := func(check func() error) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(s.Healthy))
	mux.Handle("GET /readyz", probe(s.Ready))
	// A compressor costs over a megabyte, to shrink a page of a few kilobytes.
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.args.Metrics, promhttp.HandlerOpts{DisableCompression: true}))
	return mux
}
