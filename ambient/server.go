package ambient

import (
	"context"
	"errors"
	"fmt"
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

	pluginSocket string
	// standingBy is true while another agent serves the node.
	standingBy atomic.Bool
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
		Handlers:     h,
		Dataplane:    dataplane,
		args:         &args,
		client:       client,
		ready:        ready,
		pluginSocket: pluginSocket,
		node:         newNodeWatch(&args, client),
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

	lock, err := s.lockNode()
	defer func() { _ = lock.Close() }()
	s.standingBy.Store(errors.Is(err, errAnotherAgent) && s.args.StandbySocket != "")
	if err != nil && !s.standingBy.Load() {
		return err
	}
	s.args.Logger.Info("agent starting", "node", s.args.NodeName, "backend", s.Dataplane.Backend(), "repair", s.args.RepairMode)
	if why := s.Dataplane.tellsKubelet(); why != nil {
		s.args.Logger.Info("hostNetwork pods skip policy on probe ports, as the kubelet does", "reason", why)
	}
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
	workCtx, stopWork := context.WithCancel(ctx)
	defer stopWork()
	defer context.AfterFunc(servicesCtx, stopWork)()

	group.Go(func() error {
		pace.Every(workCtx, 100*time.Millisecond, func() { s.ready.Store(s.Ready() == nil) })
		s.ready.Store(false)
		return nil
	})
	serve(s.client.Run)
	if s.args.HTTPListen != "" {
		serve(s.serveHTTP)
	}
	if s.args.StandbySocket != "" {
		serve(s.serveStandbySocket)
	}
	if lock == nil {
		lock, err = s.standBy(workCtx)
		if lock == nil {
			stopServices()
			return errors.Join(err, group.Wait())
		}
		s.standingBy.Store(false)
	}

	serve(s.cni.Run)
	if s.args.StatusSocket != "" {
		serve(s.serveStatus)
	}
	if s.args.Installer != nil {
		serve(s.args.Installer.Run)
	}
	if h.start(workCtx) == nil {
		serve(s.Dataplane.serveProxies)
		s.work(workCtx)
	}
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
	workers.Go(func() { pace.Every(ctx, 500*time.Millisecond, func() { s.node.liftTaint(ctx, s.canEnroll) }) })
	workers.Wait()
}

// Ready returns nil when the agent has caught up with the node, the runtime
// would call its plugin, and the host's rules are in place. An agent that
// stands by is ready once it could take over.
func (s *Server) Ready() error {
	if s.standingBy.Load() {
		return s.prepared()
	}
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
