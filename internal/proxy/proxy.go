package proxy

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/dns"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/proxy/xdsclient"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// Proxy serves the pods of one node, or in dedicated mode one workload.
type Proxy struct {
	config   *env.Config
	logs     *telemetry.Logs
	log      *slog.Logger
	registry *prometheus.Registry
	metrics  *metrics
	store    *mesh.Store
	xds      *xdsclient.Client // nil if discovery is off
	certs    *identity.Store
	traffic  *telemetry.Traffic
	flows    *flows.Table
	changes  *changes
	dns      *dns.Server // nil if DNS capture is off
	resolver *dns.Resolver
	meetings meetings
	// nameServers are the cluster's own.
	nameServers []netip.AddrPort

	workers      []*tunnel.Worker
	queueReaders []nfqueue.Reader // one for each worker
	nextWorker   atomic.Uint32
	clients      clientEnds
	descriptors  descriptors
	budget       tunnel.Budget
	// offloaded counts the goroutines that will post to a worker.
	offloaded sync.WaitGroup

	mu   sync.Mutex
	pods map[string]*pod
	// inherited are the pods whose listeners will come from the previous proxy.
	inherited map[string]bool
	// listed are the pods in the agent's last full list.
	listed map[string]bool

	agent atomic.Pointer[ztunnelapi.Client] // nil unless we are asking for pods
	// waitingFor is what start-up is waiting for, or nil once it is over.
	waitingFor atomic.Pointer[string]
}

// New wires a proxy and starts nothing.
func New(config *env.Config, logs *telemetry.Logs) (*Proxy, error) {
	p := &Proxy{
		config: config, logs: logs, log: logs.Logger("proxy"), registry: prometheus.NewRegistry(),
		store: mesh.NewStore(), changes: newChanges(), pods: map[string]*pod{},
		flows:        flows.NewTable(config.Flows),
		queueReaders: make([]nfqueue.Reader, config.Workers),
		clients:      clientEnds{workers: map[netip.AddrPort]*tunnel.Worker{}},
	}
	p.waitFor("xds")
	if err := p.serverLimits().Check(); err != nil {
		return nil, err
	}
	if err := p.descriptors.init(config.Limits.Descriptors); err != nil {
		return nil, err
	}
	p.budget.MaxBuffered = totalBuffered(config.Limits.TotalBufferedBytes)
	p.metrics = newMetrics(p)
	p.traffic = telemetry.NewTraffic(config.Traffic, p.store, logs)
	p.traffic.Withhold(config.HandoverSocket != "" && !config.Dedicated)

	var err error
	certs := config.Certificates
	if p.certs, err = identity.New(identity.Options{
		CA: config.CA, Shared: !config.Dedicated, TTL: certs.TTL,
		CRLPath: certs.CRLPath, CertDir: certs.Dir, SDSSocket: certs.SDSSocket, OutputDir: certs.OutputDir,
		Registerer: p.registry, Log: logs.Logger("identity"),
	}); err != nil {
		return nil, fmt.Errorf("setting up certificates: %w", err)
	}
	if conn := config.XDS; conn.Address != "" {
		conn.Enrolled = p.certs.Enrolled
		if p.xds, err = xdsclient.New(xdsclient.Options{
			Conn: conn, PodName: config.Self.Name, PodNamespace: config.Self.Namespace,
			InstanceIP: config.InstanceIP, NodeName: config.Node, Metadata: config.Metadata,
			Trust: p.certs, Registerer: p.registry, Log: logs.Logger("xds"),
		}, p.store); err != nil {
			return nil, fmt.Errorf("setting up discovery: %w", err)
		}
	}
	if err := p.setUpDNS(); err != nil {
		return nil, fmt.Errorf("setting up DNS: %w", err)
	}
	return p, nil
}

// Run serves until ctx ends or the admin interface is told to quit, and then
// lets open connections finish within the drain time.
func (p *Proxy) Run(ctx context.Context) error {
	ctx, quit := context.WithCancel(ctx)
	defer quit()
	// The parts below outlive ctx, because draining connections need them.
	lasting, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	var parts errgroup.Group
	start := func(run func(context.Context) error) {
		parts.Go(func() error { defer quit(); return run(lasting) })
	}

	for range p.config.Workers {
		w, err := tunnel.NewWorker()
		if err != nil {
			stop()
			for _, w := range p.workers {
				_ = w.Run(lasting) // lasting has ended, so this only closes its descriptors
			}
			return err
		}
		w.HoldProcessor, w.Balance = true, p.balance
		p.workers = append(p.workers, w)
	}
	for _, w := range p.workers {
		start(w.Run)
	}
	defer p.store.Subscribe(p.changes.publish)()
	start(p.certs.Run)
	start(p.traffic.Run)
	start(p.flows.Run)
	start(p.followChanges)
	start(func(ctx context.Context) error { return p.serveAdmin(ctx, quit) })
	if p.xds != nil {
		start(p.xds.Run)
	}
	if p.dns != nil {
		start(p.dns.Run)
	}

	err := p.serve(ctx)
	p.drain()
	p.retain(func(*pod) bool { return false })
	p.offloaded.Wait()
	stop()
	return cmp.Or(err, parts.Wait())
}

// HasCertificate reports whether the proxy holds a valid certificate for any identity.
func (p *Proxy) HasCertificate() bool { return p.certs.HasCertificate() }

func (p *Proxy) waitFor(what string) { p.waitingFor.Store(&what) }

// drain takes no new work, and waits for the connections that are open.
func (p *Proxy) drain() {
	p.waitFor("shutting down")
	for _, pod := range p.allPods() {
		pod.drain()
	}
	deadline := time.Now().Add(p.config.DrainTime)
	for p.connections() > 0 && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
	if left := p.connections(); left > 0 {
		p.log.Warn("the drain time is over, so connections are reset", "connections", left)
	}
}

// connections counts what is open in all pods, tunnels included.
func (p *Proxy) connections() (n int) {
	for _, pod := range p.allPods() {
		n += pod.open.count()
	}
	return n
}

func (p *Proxy) serverLimits() tunnel.Limits {
	c := p.config
	return tunnel.Limits{
		MaxStreams: c.Limits.Streams, MaxHeaderBytes: c.Limits.HeaderBytes, ControlBurst: c.Limits.ControlBurst,
		MaxStreamWindow: min(c.Tunnels.StreamWindow, 1<<30), ConnWindow: min(c.Tunnels.ConnectionWindow, 1<<30),
		MaxFrameSize: c.Tunnels.FrameSize, SettingsTimeout: c.Limits.HandshakeTimeout,
		PingInterval: c.Limits.PingInterval, PingTimeout: c.Limits.PingTimeout, DeadTimeout: c.Limits.DeadTimeout, IdleTimeout: c.Limits.IdleTimeout,
	}
}

func (p *Proxy) clientLimits() tunnel.Limits {
	limits := p.serverLimits()
	limits.MaxStreams, limits.IdleTimeout = p.config.Tunnels.MaxStreams, p.config.Tunnels.IdleTimeout
	return limits
}
