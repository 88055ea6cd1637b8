package proxy

import (
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// ownUID stands for the proxy's own network namespace. No pod UID has a slash.
const ownUID = "/self"

// agentHandler is how the node agent changes the set of pods.
type agentHandler struct{ p *Proxy }

func (h agentHandler) AddWorkload(w ztunnelapi.Workload, file *os.File) error {
	defer file.Close()
	fd, err := rawfd.Dup(file)
	if err != nil {
		return err
	}
	return h.p.addFD(w, fd)
}

func (h agentHandler) DeleteWorkload(uid string) {
	h.p.mu.Lock()
	delete(h.p.listed, uid)
	h.p.mu.Unlock()
	h.p.retain(func(pod *pod) bool { return pod.UID != uid })
}

func (h agentHandler) RetainWorkloads(uids map[string]bool) {
	h.p.retain(func(pod *pod) bool { return uids[pod.UID] || pod.UID == ownUID })
	h.p.mu.Lock()
	defer h.p.mu.Unlock()
	h.p.listed = uids
}

// hasPodList reports whether an agent has ever sent its full list of pods.
func (p *Proxy) hasPodList() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listed != nil
}

// lacksNetns reports whether the agent has listed a pod that the proxy does not serve.
func (p *Proxy) lacksNetns(uid string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listed[uid] && p.pods[uid] == nil
}

// addFD takes over fd, which is the pod's network namespace.
func (p *Proxy) addFD(w ztunnelapi.Workload, fd int) error {
	ns, err := netns.FromFD(fd)
	if err != nil {
		return err
	}
	return p.add(w, ns)
}

// add starts serving a pod, and takes over ns. For a pod that it has in that
// namespace, it only opens the listeners that are missing.
func (p *Proxy) add(w ztunnelapi.Workload, ns *netns.NS) error {
	p.retain(func(old *pod) bool { return old.UID != w.UID || old.ns.ID() == ns.ID() })
	p.mu.Lock()
	target, known := p.pods[w.UID]
	if known {
		ns.Close()
	} else {
		target = p.newPod(w, ns)
		p.pods[w.UID] = target
	}
	inherited := p.inherited[w.UID]
	p.mu.Unlock()
	if !inherited {
		if err := target.listen(); err != nil {
			p.retain(func(other *pod) bool { return other != target || known })
			return fmt.Errorf("listening in pod %s: %w", target, err)
		}
	}
	if !known {
		p.metrics.podsStarted.Inc()
		p.log.Info("serving a pod", "pod", target.String(), "uid", w.UID)
		p.changes.wake.Raise()
	}
	return nil
}

// retain stops every pod that keep refuses, and resets its connections.
func (p *Proxy) retain(keep func(*pod) bool) {
	var gone []*pod
	p.mu.Lock()
	for uid, pod := range p.pods {
		if !keep(pod) {
			delete(p.pods, uid)
			gone = append(gone, pod)
		}
	}
	p.mu.Unlock()
	for _, pod := range gone {
		pod.stop()
		p.metrics.podsStopped.Inc()
		p.log.Info("no longer serving a pod", "pod", pod.String(), "uid", pod.UID)
	}
}

func (p *Proxy) allPods() []*pod {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.pods))
}

func (p *Proxy) pod(uid string) *pod {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pods[uid]
}

// agentPods returns the pods other than the proxy's own.
func (p *Proxy) agentPods() []*pod {
	return slices.DeleteFunc(p.allPods(), func(pod *pod) bool { return pod.UID == ownUID })
}
