package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/pprof"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/common/expfmt"

	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/version"
)

const index = `GET  /config_dump    workloads, services, policies, certificates and connections
GET  /flows          who has connected to whom; narrow it with ?namespace=NAME and ?within=10m
POST /logging        show the log filter; change it with ?level=debug, ?level=SCOPE=LEVEL or ?reset
POST /quitquitquit   drain and exit
GET  /debug/pprof/   profiles
`

func (s *Server) adminHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, index) })
	mux.HandleFunc("/config_dump", s.configDump)
	mux.HandleFunc("GET /flows", s.flows)
	mux.HandleFunc("POST /logging", s.logging)
	mux.HandleFunc("POST /quitquitquit", func(w http.ResponseWriter, _ *http.Request) {
		s.log.Info("asked to drain and exit")
		fmt.Fprintln(w, "shutdown now")
		s.opts.Quit()
	})
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	// A port-forward puts this interface within reach of the operator's browser.
	return http.NewCrossOriginProtection().Handler(mux)
}

func (s *Server) configDump(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	config, err := json.Marshal(s.opts.Config)
	if err == nil {
		err = dump.Write(w, s.opts.Store.Snapshot(), dump.Local{
			Certificates: s.opts.Certificates(), Pods: s.opts.Pods(), Config: config, Disconnected: s.opts.Disconnected(),
			Version: dump.Version{Product: dump.Product, Version: version.String(), Go: runtime.Version()},
		})
	}
	if err != nil {
		s.log.Debug("the config dump was cut short", "error", err)
	}
}

func (s *Server) flows(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	within, err := time.ParseDuration(cmp.Or(query.Get("within"), "0"))
	if err != nil {
		http.Error(w, "within: "+err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if err := s.opts.Flows.WriteJSON(w, query.Get("namespace"), within); err != nil {
		s.log.Debug("the list of flows was cut short", "error", err)
	}
}

func (s *Server) logging(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	if level, reset := query.Get("level"), query.Has("reset"); level != "" || reset {
		if err := s.opts.Logs.ChangeFilter(reset, level); err != nil {
			http.Error(w, "Invalid level provided: "+err.Error(), http.StatusBadRequest)
			return
		}
		s.log.Info("the log filter changed", "filter", s.opts.Logs.Filter())
	}
	fmt.Fprintf(w, "current log level is %s\n", s.opts.Logs.Filter())
}

func (s *Server) metricsHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", s.metrics)
	mux.HandleFunc("GET /stats/prometheus", s.metrics)
	return mux
}

func (s *Server) metrics(w http.ResponseWriter, _ *http.Request) {
	families, err := s.opts.Registry.Gather()
	if err != nil {
		s.log.Warn("some metrics could not be gathered", "error", err)
	}
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			s.log.Debug("the scrape was cut short", "error", err)
			return
		}
	}
	if err := s.opts.Traffic.WriteMetrics(w); err != nil {
		s.log.Debug("the scrape was cut short", "error", err)
	}
}

func (s *Server) healthHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz/ready", func(w http.ResponseWriter, _ *http.Request) {
		if pending := slices.Sorted(slices.Values(s.opts.Pending())); len(pending) > 0 {
			http.Error(w, "not ready, pending: "+strings.Join(pending, ", "), http.StatusInternalServerError)
			return
		}
		fmt.Fprintln(w, "ready")
	})
	mux.HandleFunc("GET /healthz/live", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), liveTimeout)
		defer cancel()
		if err := s.opts.Live(ctx); err != nil {
			http.Error(w, "not live: "+err.Error(), http.StatusInternalServerError)
			return
		}
		fmt.Fprintln(w, "live")
	})
	return mux
}
