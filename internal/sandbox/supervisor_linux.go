package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/manifests"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/sys/unshare"
)

// concurrentPlugins bounds the CNI calls that run at once.
const concurrentPlugins = 8

type supervisor struct {
	// ctx is the sandbox's life, which outlasts the request that starts a task.
	ctx   context.Context
	end   context.CancelCauseFunc
	tasks sync.WaitGroup

	plan      plan
	log       *slog.Logger
	reaper    *reaper
	addresses addressPlan
	hub       *host

	cluster     *kube.Client
	nodeObjects *kube.Informer[*corev1.Node]
	podObjects  *kube.Informer[*corev1.Pod]
	services    *kube.Informer[*corev1.Service]
	changed     pace.Signal

	control      *daemon
	controlReady chan struct{}
	pluginSlots  chan struct{}

	mu            sync.Mutex
	nodes         []*node
	pods          map[string]*pod
	refused       map[string]error // the pods whose manifests cannot be followed
	addressOwners map[netip.Addr]string
}

var errAbandoned = errors.New("the process that started the sandbox has ended")

// Supervise is the main function of the process that [Up] starts.
func Supervise(ctx context.Context) error {
	if os.Getpid() != 1 {
		return errors.New("the supervisor is started by \"ambientctl sandbox up\"")
	}
	// It is never closed, so that its lock lasts exactly as long as the process.
	unix.CloseOnExec(stateDirFD)
	lifeline, err := rawfd.UnixConn(lifelineFD)
	if err != nil {
		return err
	}
	s := &supervisor{
		log:           slog.New(slog.NewTextHandler(os.Stderr, nil)),
		changed:       pace.NewSignal(),
		controlReady:  make(chan struct{}),
		pluginSlots:   make(chan struct{}, concurrentPlugins),
		pods:          map[string]*pod{},
		addressOwners: map[netip.Addr]string{},
	}
	text, err := os.ReadFile(planName)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, &s.plan); err != nil {
		return err
	}
	s.ctx, s.end = context.WithCancelCause(ctx)
	return s.run(lifeline)
}

func (s *supervisor) run(lifeline *net.UnixConn) error {
	ready := make(chan struct{})
	s.tasks.Go(func() {
		defer context.AfterFunc(s.ctx, func() { _ = lifeline.CloseRead() })()
		_, _ = lifeline.Read(make([]byte, 1))
		select {
		case <-ready:
			if !s.plan.Attached {
				return
			}
		default:
		}
		s.end(errAbandoned)
	})

	err := s.start(func(step string) { _ = send(lifeline, reply{Progress: step}) })
	if err == nil {
		close(ready)
		err = send(lifeline, reply{})
	}
	if err != nil {
		s.end(err)
	}
	<-s.ctx.Done()
	s.tasks.Wait()
	if err != nil {
		// Up removes the state directory next, so nothing may be writing there.
		_ = send(lifeline, reply{Error: err.Error()})
	}
	if errors.Is(context.Cause(s.ctx), errAbandoned) {
		for _, n := range s.nodes {
			_ = unix.Unmount(n.netnsDir(), unix.MNT_DETACH)
		}
		return removeStateDir(s.plan.StateDir)
	}
	return err
}

func (s *supervisor) start(progress func(string)) error {
	if _, err := manifests.Load(s.plan.Manifests); err != nil {
		return err
	}
	if err := s.prepareNamespaces(); err != nil {
		return unshare.ExplainForbidden(err)
	}
	if err := s.watchManifests(); err != nil {
		return err
	}
	if err := s.serveDNS(); err != nil {
		return fmt.Errorf("starting DNS: %w", err)
	}
	s.control = s.newControl()
	listener, err := net.ListenUnix("unix", socketAddr(stateDirFD))
	if err != nil {
		return err
	}
	s.tasks.Go(func() { s.serve(listener) })

	s.reconcile()
	if err := s.refusals(); err != nil {
		return err
	}
	s.tasks.Go(s.follow)
	info := s.info()
	progress(fmt.Sprintf("Starting control and %s...", count(len(info.Nodes), "node")))
	if err := s.control.restart(s.ctx, RestartOptions{}); err != nil {
		return err
	}
	close(s.controlReady)
	if err := s.awaitNodes(s.ctx); err != nil {
		return err
	}
	progress(fmt.Sprintf("Starting %s...", count(len(info.Pods), "pod")))
	return s.sync(s.ctx)
}

// prepareNamespaces furnishes the namespaces that the supervisor was born in.
func (s *supervisor) prepareNamespaces() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keeping the sandbox's mounts to itself: %w", err)
	}
	outerProc, err := os.OpenRoot("/proc")
	if err != nil {
		return err
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mounting the sandbox's /proc: %w", err)
	}
	s.reaper = &reaper{outerProc: outerProc, children: map[int]*process{}}
	s.tasks.Go(func() { s.reaper.run(s.ctx) })

	// Children inherit a limit that is set here, but not the one that Go raised.
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err == nil {
		files.Cur = files.Max
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)
	}

	s.addresses = addressPlan{ipv6: hasIPv6()}
	if s.hub, err = newHub(s.addresses.hub()); err != nil {
		return fmt.Errorf("making the sandbox's network: %w", err)
	}
	return s.mountResolver("")
}

func (s *supervisor) watchManifests() (err error) {
	if err := os.MkdirAll(s.path(clusterName), 0o700); err != nil {
		return err
	}
	s.cluster, err = kube.New(kube.Config{Manifests: s.plan.Manifests, StateDir: s.path(clusterName), Writer: "sandbox", Log: s.log})
	if err != nil {
		return err
	}
	s.nodeObjects = kube.Watch(s.cluster, resource.Nodes, resource.Filter{})
	s.podObjects = kube.Watch(s.cluster, resource.Pods, resource.Filter{})
	s.services = kube.Watch(s.cluster, resource.Services, resource.Filter{})
	s.nodeObjects.OnChange(func(_, _ *corev1.Node) { s.changed.Raise() })
	s.podObjects.OnChange(func(_, _ *corev1.Pod) { s.changed.Raise() })
	s.tasks.Go(func() {
		if err := s.cluster.Run(s.ctx); err != nil && s.ctx.Err() == nil {
			s.log.Error("cannot follow the manifests", "error", err)
			s.end(err)
		}
	})
	return s.cluster.WaitForSync(s.ctx)
}

// path names a file in the state directory.
func (s *supervisor) path(elements ...string) string {
	return filepath.Join(s.plan.StateDir, filepath.Join(elements...))
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
