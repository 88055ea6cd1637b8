package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const podRetryDelay = 250 * time.Millisecond

// pod is one life of a Pod object. What changes is guarded by supervisor.mu.
type pod struct {
	object *corev1.Pod // as it was at the start
	node   *node
	ips    []netip.Addr
	// pinned is whether the manifest gave the addresses.
	pinned bool
	stop   context.CancelFunc

	host    *host // nil unless the pod runs
	waiting error // why it does not
}

func podName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }

// runPod keeps the pod running until ctx ends. Like a runtime, it answers a
// failed start with a new namespace.
func (s *supervisor) runPod(ctx context.Context, p *pod) {
	select {
	case <-p.node.started:
	case <-ctx.Done():
		return
	}
	for {
		var err error
		if p.object.Spec.HostNetwork {
			err = s.publish(ctx, p, p.node.host)
		} else {
			err = s.runInNamespace(ctx, p)
		}
		if ctx.Err() != nil {
			return
		}
		s.log.Warn("cannot start a pod", "pod", podName(p.object), "error", err)
		s.setPodState(p, nil, err)
		if !pace.Sleep(ctx, podRetryDelay) {
			return
		}
	}
}

func (s *supervisor) runInNamespace(ctx context.Context, p *pod) error {
	h, err := p.node.host.attach(p.ips, false)
	if err != nil {
		return err
	}
	id := strings.ToLower(rand.Text())
	a := attachment{id: id, path: filepath.Join(p.node.netnsDir(), "cni-"+id), host: h}
	defer s.tearDown(p, a)
	if err := h.ns.Mount(a.path); err != nil {
		return err
	}
	select {
	case s.pluginSlots <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	err = s.callPlugin(ctx, "ADD", p, a)
	<-s.pluginSlots
	if err != nil {
		return err
	}
	return s.publish(ctx, p, h)
}

func (s *supervisor) tearDown(p *pod, a attachment) {
	if s.ctx.Err() != nil {
		// The kernel is about to remove everything, and much faster.
		return
	}
	if err := s.callPlugin(s.ctx, "DEL", p, a); err != nil {
		s.log.Warn("cannot remove a pod cleanly", "pod", podName(p.object), "error", err)
	}
	a.host.detach()
	_ = unix.Unmount(a.path, unix.MNT_DETACH)
	_ = os.Remove(a.path)
}

// publish reports the pod as running in h, and waits for ctx to end.
func (s *supervisor) publish(ctx context.Context, p *pod, h *host) error {
	if err := kube.PatchStatus(ctx, s.cluster, resource.Pods, p.object, p.status()); err != nil {
		return fmt.Errorf("writing its status: %w", err)
	}
	s.setPodState(p, h, nil)
	<-ctx.Done()
	s.setPodState(p, nil, errors.New("it is being removed"))
	return ctx.Err()
}

// status is what a kubelet would report. It leaves alone what the manifest says
// itself, so that later edits to that still show.
func (p *pod) status() corev1.PodStatus {
	status := corev1.PodStatus{HostIP: p.node.host.ips[0].String()}
	for _, ip := range p.node.host.ips {
		status.HostIPs = append(status.HostIPs, corev1.HostIP{IP: ip.String()})
	}
	if !p.pinned {
		status.PodIP = p.ips[0].String()
		for _, ip := range p.ips {
			status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: ip.String()})
		}
	}
	if phase := p.object.Status.Phase; phase == "" || phase == corev1.PodPending {
		status.Phase = corev1.PodRunning
	}
	if len(p.object.Status.Conditions) == 0 {
		status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}}
	}
	return status
}

func (s *supervisor) setPodState(p *pod, h *host, waiting error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.host, p.waiting = h, waiting
}
