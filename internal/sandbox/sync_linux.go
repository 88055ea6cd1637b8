package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/kube/manifests"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const syncTimeout = 2 * time.Minute

func (s *supervisor) info() *Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	info := &Info{Manifests: s.plan.Manifests, ClusterState: s.path(clusterName), Control: s.control.describe()}
	for _, n := range s.nodes {
		info.Nodes = append(info.Nodes, Node{Name: n.name, IPs: n.host.ips, Dir: n.dir, Agent: n.agent.describe(), Proxy: n.proxy.describe()})
	}
	for name, p := range s.pods {
		described := Pod{Name: name, Node: p.node.name, IPs: p.ips}
		if object, ok := s.podObjects.Get(p.object.Namespace, p.object.Name); ok {
			described.Enrolled = object.Annotations["ambient.istio.io/redirection"] == "enabled"
			described.HBONE = described.Enrolled || object.Labels["networking.istio.io/tunnel"] == "http"
		}
		if p.waiting != nil {
			described.Waiting = p.waiting.Error()
		}
		info.Pods = append(info.Pods, described)
	}
	for name, err := range s.refused {
		info.Pods = append(info.Pods, Pod{Name: name, Waiting: err.Error()})
	}
	slices.SortFunc(info.Pods, func(a, b Pod) int { return strings.Compare(a.Name, b.Name) })
	return info
}

func (s *supervisor) allNodes() []*node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.nodes)
}

// refusals reports the pods that cannot run as they are written.
func (s *supervisor) refusals() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(s.refused)) {
		errs = append(errs, fmt.Errorf("pod %s cannot run: %w", name, s.refused[name]))
	}
	return errors.Join(errs...)
}

func (s *supervisor) awaitNodes(ctx context.Context) error {
	for _, n := range s.allNodes() {
		select {
		case <-n.started:
			if n.startErr != nil {
				return n.startErr
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// sync waits until the pods and the proxies have caught up with the manifests.
func (s *supervisor) sync(ctx context.Context) error {
	snapshot, err := manifests.Load(s.plan.Manifests)
	if err != nil {
		return err
	}
	wanted := slices.DeleteFunc(manifests.Objects(snapshot, resource.Pods), func(pod *corev1.Pod) bool { return !runnable(pod) })
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	for {
		began := time.Now()
		behind := s.podsBehind(wanted)
		if behind == nil {
			behind = s.proxiesBehind(ctx)
		}
		// Asking costs the proxies time, the more so the larger the mesh.
		if behind == nil || !pace.Sleep(ctx, time.Since(began)+pollInterval) {
			return behind
		}
	}
}

func (s *supervisor) podsBehind(wanted []*corev1.Pod) error {
	if err := s.refusals(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, object := range wanted {
		name := podName(object)
		switch p := s.pods[name]; {
		case p == nil || !p.node.suits(object):
			return fmt.Errorf("pod %s has not been seen", name)
		case p.waiting != nil:
			return fmt.Errorf("pod %s does not run: %w", name, p.waiting)
		}
	}
	if len(s.pods) > len(wanted) {
		return errors.New("a pod that left the manifests still runs")
	}
	return nil
}

func (s *supervisor) proxiesBehind(ctx context.Context) error {
	pods := s.info().Pods
	for _, n := range s.allNodes() {
		proxy := n.proxy.live()
		if proxy == nil {
			continue
		}
		var held dump.Dump
		body, err := proxy.host.get(ctx, ProxyAdminURL+"/config_dump")
		if err != nil && !proxy.own && ctx.Err() == nil {
			// Speaking ZDS does not oblige a proxy to have this page.
			continue
		}
		if err == nil {
			err = json.Unmarshal(body, &held)
		}
		if err == nil {
			err = dumpBehind(&held, n.name, pods, s.control.live() != nil)
		}
		if err != nil {
			return fmt.Errorf("%s has not caught up: %w", n.proxy.name, err)
		}
	}
	return nil
}

// dumpBehind says what a proxy has yet to learn about the pods, or returns nil.
func dumpBehind(d *dump.Dump, node string, pods []Pod, controlRuns bool) error {
	served := map[string]bool{}
	for _, state := range d.Pods {
		served[state.Info.Namespace+"/"+state.Info.Name] = true
	}
	known := map[string]int{}
	for i, w := range d.Workloads {
		if strings.Contains(w.UID, "//Pod/") {
			known[w.Namespace+"/"+w.Name] = i
		}
	}
	for _, pod := range pods {
		// A pod that has left is served for as long as it has connections.
		if pod.Node == node && pod.Enrolled && !served[pod.Name] {
			return fmt.Errorf("pod %s is annotated as enrolled, but not served", pod.Name)
		}
		i, ok := known[pod.Name]
		delete(known, pod.Name)
		switch {
		case !controlRuns || pod.Waiting != "":
		case !ok || !slices.Contains(d.Workloads[i].IPs, pod.IPs[0]):
			return fmt.Errorf("it does not know pod %s at %s", pod.Name, pod.IPs[0])
		case pod.HBONE != (d.Workloads[i].Protocol == "HBONE"):
			return fmt.Errorf("it has the protocol %s for pod %s", d.Workloads[i].Protocol, pod.Name)
		}
	}
	for name := range known {
		if controlRuns {
			return fmt.Errorf("it still knows pod %s", name)
		}
	}
	return nil
}
