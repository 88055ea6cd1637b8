package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// follow reconciles after each change, until the sandbox ends.
func (s *supervisor) follow() {
	for {
		select {
		case <-s.changed:
			s.reconcile()
		case <-s.ctx.Done():
			return
		}
	}
}

func runnable(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed
}

// reconcile starts and stops nodes and pods to match the manifests.
func (s *supervisor) reconcile() {
	s.mu.Lock()
	defer s.mu.Unlock()
	nodes := s.nodeObjects.List()
	slices.SortFunc(nodes, func(a, b *corev1.Node) int { return strings.Compare(a.Name, b.Name) })
	for _, object := range nodes {
		// A pod on the node reports the error.
		_, _ = s.ensureNode(object.Name)
	}

	objects := slices.DeleteFunc(s.podObjects.List(), func(pod *corev1.Pod) bool { return !runnable(pod) })
	slices.SortFunc(objects, func(a, b *corev1.Pod) int { return strings.Compare(podName(a), podName(b)) })
	wanted := make(map[string]*corev1.Pod, len(objects))
	requested := map[netip.Addr]bool{}
	for _, object := range objects {
		wanted[podName(object)] = object
		ips, _ := requestedIPs(object)
		for _, ip := range ips {
			requested[ip] = true
		}
	}
	for name, p := range s.pods {
		if !p.matches(wanted[name]) {
			p.stop()
		}
	}

	refused := map[string]error{}
	for _, object := range objects {
		name := podName(object)
		if s.pods[name] != nil {
			continue
		}
		if err := s.admit(object, requested); err != nil {
			refused[name] = err
			if s.refused[name] == nil {
				s.log.Error("cannot run a pod", "pod", name, "error", err)
			}
		}
	}
	s.refused = refused
}

// matches reports whether the running pod is still the one that object describes.
func (p *pod) matches(object *corev1.Pod) bool {
	if object == nil || object.UID != p.object.UID || !p.node.suits(object) || object.Spec.HostNetwork != p.object.Spec.HostNetwork {
		return false
	}
	if object.Spec.HostNetwork {
		return true
	}
	ips, err := requestedIPs(object)
	return err != nil || slices.Equal(ips, p.ips) || len(ips) == 0 && !p.pinned
}

func (n *node) suits(pod *corev1.Pod) bool {
	return pod.Spec.NodeName == "" || pod.Spec.NodeName == n.name
}

func (s *supervisor) ensureNode(name string) (*node, error) {
	if n := s.findNode(name); n != nil {
		return n, nil
	}
	n, err := s.newNode(name, len(s.nodes)+1)
	if err != nil {
		return nil, err
	}
	s.nodes = append(s.nodes, n)
	s.tasks.Go(func() {
		n.start(s.ctx, s.controlReady)
		if n.startErr != nil && s.ctx.Err() == nil {
			s.log.Error("cannot start a node", "node", name, "error", n.startErr)
		}
	})
	return n, nil
}

func (s *supervisor) findNode(name string) *node {
	if i := slices.IndexFunc(s.nodes, func(n *node) bool { return n.name == name }); i >= 0 {
		return s.nodes[i]
	}
	return nil
}

// admit gives a pod its node and addresses, and starts it.
func (s *supervisor) admit(object *corev1.Pod, requested map[netip.Addr]bool) error {
	if object.Spec.NodeName == "" {
		object = object.DeepCopy()
		object.Spec.NodeName = "node-1"
		if len(s.nodes) > 0 {
			object.Spec.NodeName = s.nodes[0].name
		}
		if err := kube.PatchSpec(s.ctx, s.cluster, resource.Pods, object, map[string]string{"nodeName": object.Spec.NodeName}); err != nil {
			return fmt.Errorf("giving it a node: %w", err)
		}
	}
	n, err := s.ensureNode(object.Spec.NodeName)
	if err != nil {
		return err
	}
	p := &pod{object: object, node: n, waiting: errors.New("it is starting")}
	if err := s.assignAddresses(p, requested); err != nil {
		return err
	}
	var ctx context.Context
	ctx, p.stop = context.WithCancel(s.ctx)
	s.pods[podName(object)] = p
	s.tasks.Go(func() {
		s.runPod(ctx, p)
		if _, ok := s.podObjects.Get(object.Namespace, object.Name); !ok {
			// A later pod of this name must not inherit its status and annotations.
			_ = kube.Delete(s.ctx, s.cluster, resource.Pods, object.Namespace, object.Name)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.pods, podName(object))
		for _, ip := range p.ips {
			delete(s.addressOwners, ip)
		}
		s.changed.Raise()
	})
	return nil
}

func (s *supervisor) assignAddresses(p *pod, requested map[netip.Addr]bool) (err error) {
	if p.object.Spec.HostNetwork {
		p.ips = p.node.host.ips
		return nil
	}
	if p.ips, err = requestedIPs(p.object); err != nil {
		return err
	}
	p.pinned = len(p.ips) > 0
	if !p.pinned {
		p.ips, err = s.addresses.pod(p.node.index, func(ip netip.Addr) bool { return requested[ip] || s.addressOwners[ip] != "" })
		if err != nil {
			return err
		}
	}
	for _, ip := range p.ips {
		if owner := s.addressOwners[ip]; owner != "" {
			return fmt.Errorf("its address %s belongs to %s", ip, owner)
		}
		if ip.Is6() && !s.addresses.ipv6 {
			return fmt.Errorf("its address is %s, and this machine has no IPv6", ip)
		}
	}
	for _, ip := range p.ips {
		s.addressOwners[ip] = podName(p.object)
	}
	return nil
}
