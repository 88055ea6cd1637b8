package dns

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/mesh"
)

// Options configure a Server.
type Options struct {
	Store *mesh.Store
	// Synced is closed once the store has been filled. Until then a query
	// waits a little, so that a mesh name is not given its outside address.
	// Nil means filled.
	Synced <-chan struct{}

	ClusterDomain string
	// Network is that of a pod whose workload record has not arrived.
	Network string
	// PreferredNamespace breaks ties between services with one hostname.
	PreferredNamespace string
	// IPv6 allows AAAA records in answers.
	IPv6 bool
	// RefuseUnknown says that the proxy carries no connection to an address outside the mesh.
	RefuseUnknown bool
	// Fallback takes a query whose original server is not known, as for one
	// that was sent straight to the proxy's port. Only these servers' answers are trusted.
	Fallback []netip.AddrPort

	Registerer prometheus.Registerer
	Log        *slog.Logger
}

// Server serves the DNS sockets of all of a proxy's pods.
type Server struct {
	opts    Options
	loop    *loop.Loop
	metrics *metrics
	// buffer receives datagrams on the loop.
	buffer   []byte
	complain rate.Sometimes
}

// NewServer returns a server with no pods. Run must follow, to release it.
func NewServer(opts Options) (*Server, error) {
	l, err := loop.New()
	if err != nil {
		return nil, fmt.Errorf("starting the DNS proxy: %w", err)
	}
	return &Server{
		opts: opts, loop: l, metrics: newMetrics(opts.Registerer),
		buffer: make([]byte, dns.MaxMsgSize), complain: rate.Sometimes{Interval: 10 * time.Second},
	}, nil
}

// Run serves until ctx ends. The caller still closes each Attachment.
func (s *Server) Run(ctx context.Context) error { return s.loop.Run(ctx) }

func (s *Server) warn(message, pod string, err error) {
	s.complain.Do(func() { s.opts.Log.Warn(message, "pod", pod, "error", err) })
}

func (s *Server) synced() bool {
	select {
	case <-s.opts.Synced:
		return true
	default:
		return s.opts.Synced == nil
	}
}

// ReadServers reads the name servers of a file such as /etc/resolv.conf. A missing file has none.
func ReadServers(path string) (servers []netip.AddrPort, err error) {
	file, err := dns.ClientConfigFromFile(path)
	if os.IsNotExist(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("reading name servers: %w", err)
	}
	for _, server := range file.Servers {
		if ip, err := netip.ParseAddr(server); err == nil {
			servers = append(servers, netip.AddrPortFrom(ip.Unmap(), 53))
		}
	}
	return servers, nil
}
