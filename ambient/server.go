package ambient

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Server is a node agent.
type Server struct {
	Handlers  *K8sHandlers
	Dataplane *MeshDataplane

	args   *AmbientArgs
	client *kube.Client
	ready  *atomic.Bool
	cni    *cniserver.Server
	node   *nodeWatch
}

// NewServer builds an agent that answers the CNI plugin on pluginSocket. It
// starts nothing and changes nothing on the node. While the agent runs, it
// keeps ready, which may be nil, equal to whether [Server.Ready] passes.
func NewServer(ctx context.Context, ready *atomic.Bool, pluginSocket string, args AmbientArgs) (*Server, error) {
	args.fillDefaults()
	if err := errors.Join(ctx.Err(), args.validate()); err != nil {
		return nil, err
	}
	if pluginSocket == "" {
		return nil, errors.New("the CNI socket's path is required")
	}
	if ready == nil {
		ready = new(atomic.Bool)
	}
	client, err := args.connect()
	if err != nil {
		return nil, err
	}
	var h *K8sHandlers
	dataplane, err := newMeshDataplane(&args, func() { h.pods.markDirty(func(*podRecord) bool { return true }) })
	if err != nil {
		return nil, err
	}
	h = newK8sHandlers(&args, client, dataplane)
	return &Server{
		Handlers:  h,
		Dataplane: dataplane,
		args:      &args,
		client:    client,
		ready:     ready,
		node:      newNodeWatch(&args, client),
		cni: cniserver.NewServer(cniserver.ServerConfig{
			Path: pluginSocket, Handler: h, Logger: args.Logger, Observe: h.metrics.observeCNI,
		}),
	}, nil
}

// Run serves until ctx ends, and may be called once. It leaves every pod
// captured and the plugin in place for the next agent, unless it is certain
// that the agent is being uninstalled.
func (s *Server) Run(ctx context.Context) (err error) {
	h := s.Handlers
	defer func() { err = errors.Join(err, s.close()) }()

	// A second agent must fail before it takes the first one's sockets.
	if s.args.StatusSocket != "" && agentAnswers(s.args.StatusSocket) {
		return fmt.Errorf("another agent is running on %s", s.args.StatusSocket)
	}
	services := []func(context.Context) error{s.client.Run, s.cni.Run}
	if s.args.HTTPListen != "" {
		listener, err := net.Listen("tcp", s.args.HTTPListen)
		if err != nil {
			return fmt.Errorf("serve health and metrics: %w", err)
		}
		services = append(services, func(ctx context.Context) error { return s.serveHTTP(ctx, listener) })
	}
	if s.args.StatusSocket != "" {
		services = append(services, s.serveStatus)
	}
	if s.args.Installer != nil {
		services = append(services, s.args.Installer.Run)
	}
	s.args.Logger.Info("agent starting", "node", s.args.NodeName, "backend", s.Dataplane.Backend(), "repair", s.args.RepairMode)

	if s.args.IPv6 && !s.Dataplane.hostHasIPv6() {
		s.args.Logger.Info("this node has no IPv6; pods that have none are captured on IPv4 alone")
	}

	// The sockets and watches outlive ctx, because an uninstall needs them.
	servicesCtx, stopServices := context.WithCancel(context.WithoutCancel(ctx))
	defer stopServices()
	group, servicesCtx := errgroup.WithContext(servicesCtx)
	serve := func(run func(context.Context) error) {
		group.Go(func() error {
			if err := run(servicesCtx); servicesCtx.Err() == nil {
				return err
			}
			return nil
		})
	}
	for _, run := range services {
		serve(run)
	}

	workCtx, stopWork := context.WithCancel(ctx)
	defer stopWork()
	defer context.AfterFunc(servicesCtx, stopWork)()
	if h.start(workCtx) == nil {
		serve(s.Dataplane.serveProxies)
		s.work(workCtx)
	}
	s.ready.Store(false)
	if servicesCtx.Err() == nil {
		err = s.uninstallIfRemoved(servicesCtx)
	}
	stopServices()
	return errors.Join(err, group.Wait())
}

func (s *Server) close() error {
	h := s.Handlers
	h.pods.dirty.ShutDown()
	h.publisher.queue.ShutDown()
	h.pods.each(h.pods.all(), h.claims.drop)
	return s.Dataplane.close()
}

func (s *Server) work(ctx context.Context) {
	s.args.Logger.Info("agent started", "pods", len(s.Handlers.pods.all()))
	var workers sync.WaitGroup
	workers.Go(func() { s.Handlers.run(ctx) })
	workers.Go(func() { s.Handlers.runSweeps(ctx) })
	workers.Go(func() { s.Handlers.publisher.run(ctx) })
	workers.Go(func() { pace.Every(ctx, 100*time.Millisecond, func() { s.ready.Store(s.Ready() == nil) }) })
	workers.Go(func() { pace.Every(ctx, 500*time.Millisecond, func() { s.node.liftTaint(ctx, s.canEnroll) }) })
	workers.Wait()
}

// Ready returns nil when the agent has caught up with the node, the runtime
// would call its plugin, and the host's rules are in place.
func (s *Server) Ready() error {
	if s.args.ReadyNeedsProxy {
		return s.canEnroll()
	}
	return s.installed()
}

func (s *Server) installed() error {
	err := s.Handlers.ready()
	if s.args.Installer != nil {
		err = errors.Join(err, s.args.Installer.Ready())
	}
	return err
}

// canEnroll returns nil when a new pod of the mesh could start on the node.
func (s *Server) canEnroll() error {
	err := s.installed()
	if !s.Dataplane.hasProxy() {
		err = errors.Join(err, fmt.Errorf("no proxy is connected to %s", s.args.ZDSSocket))
	}
	return err
}

// Healthy returns an error when the agent is stuck and a restart would help.
func (s *Server) Healthy() error {
	err := errors.Join(s.Handlers.healthy(time.Now()), s.Dataplane.healthy())
	if s.args.Installer != nil {
		err = errors.Join(err, s.args.Installer.Healthy())
	}
	return err
}
