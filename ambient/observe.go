package ambient

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/netns/redirect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// observation is all that a plan depends on.
type observation struct {
	now             time.Time
	repairMode      RepairMode
	resetExisting   bool
	withdrawalDelay time.Duration
	uninstall       uninstallStage
	// starting is true during CNI ADD: no container has started, so nothing can be broken.
	starting bool

	// What the API shows. The decision has no reason while the pod's namespace is not known.
	gone     bool
	pod      *corev1.Pod
	decision membership.Decision
	// ignored says what will not be captured as asked.
	ignored []string
	// exclusions are the annotations that keep traffic from the proxy.
	exclusions []string

	// What the agent remembers.
	last     outcome
	expect   expectation
	hadNetns bool
	memory   netnsMemory

	// What the node shows. netnsChanged means that the netns in hand, or the lack of one, is out of date.
	netns        netnsState
	netnsChanged bool
	searchBasis  searchBasis
	// delivering says that the pod has ended, and that its netns in hand is kept for the proxy to finish.
	delivering bool
	reading
}

// netnsState says whether a pod's network namespace is at hand.
type netnsState int

const (
	netnsIrrelevant netnsState = iota // the pod has none of its own, or is known to hold no rules
	netnsUnsearched                   // only a search of the node can tell
	netnsUnknown                      // the search failed
	netnsNone
	netnsHeld
)

func (o observation) mayBeCaptured() bool { return o.decision.Member || o.expect == expectRules }

// failure is the phase after a failed read or write. A netns that is only now starting was never captured.
func (o observation) failure() phase {
	if o.starting {
		return phaseUncaptured
	}
	return phaseFailed
}

// observe reads the API's cache and the kernel, and changes neither. It also returns the
// pod as the data plane takes it, with the netns that was read.
func (h *K8sHandlers) observe(p *podRecord, t trigger) (observation, meshPod) {
	if p.netns != nil {
		h.dataplane.beginCheck(p.netns)
	}
	o := observation{
		now: time.Now(), repairMode: h.args.RepairMode, resetExisting: h.args.ResetExistingConnections || h.pods.asksForReset(p), starting: t.starting,
		gone: p.isGone(), pod: p.object.Load(), decision: h.pods.decide(p),
		last: p.last(), expect: p.expect, withdrawalDelay: h.args.withdrawalDelay, uninstall: h.pods.uninstall.Load(),
	}
	o.searchBasis = searchBasis{fmt.Sprint(statusIPs(o.pod)), h.claims.abandoned.Load()}

	ns := p.netns
	switch {
	case o.gone || o.decision.Reason != "" && hasNoNetns(o.pod):
		ns, o.delivering = nil, o.uninstall == notUninstalling && h.isDelivering(p)
	case o.decision.Reason == "":
	case t.starting:
		o.netns = netnsHeld
	case !p.isSettledOutside(o):
		ns, o.netns, o.err = h.locate(p, t.found, o.mayBeCaptured())
	case ns != nil && !ns.isMounted():
		ns = nil
	}
	o.netnsChanged = ns != p.netns
	o.hadNetns = p.ended != nil || o.netnsChanged && p.netns != nil
	if !o.netnsChanged {
		o.memory = p.memory
	}

	// A pod with no runtime class uses the node's kernel even if it moves its address, as KubeVirt's do.
	if o.netns == netnsHeld && o.decision.Member && !t.starting && o.pod.Spec.RuntimeClassName != nil {
		p.bypassed, o.err = h.dataplane.isBypassed(ns)
		o.decision = h.pods.decide(p)
	}
	pod, ignored := describe(h.args, p, ns)
	o.ignored, o.exclusions = ignored, podcapture.Exclusions(pod.capture)
	// A member that is starting is captured whatever its netns holds.
	if o.netns == netnsHeld && o.err == nil && (!t.starting || !o.decision.Member) {
		o.reading = h.dataplane.read(pod, o.decision.Member)
	}
	return o, pod
}

// isDelivering is for a pod whose end the API shows before CNI DEL, which would wait as well.
func (h *K8sHandlers) isDelivering(p *podRecord) bool {
	if since := p.memory.endedAt; !since.IsZero() && time.Since(since) > deliveryLimit {
		return false
	}
	return p.netns != nil && p.netns.written != nil && p.netns.isMounted() && h.dataplane.isDelivering(p.netns)
}

func hasNoNetns(pod *corev1.Pod) bool {
	return pod.Spec.HostNetwork || membership.HasFinished(pod)
}

// isGone reports whether the record has outlived its pod. The API is the
// authority, except on a static pod, whose mirror can be deleted under it, and
// on a pod that the watch has yet to show.
func (p *podRecord) isGone() bool {
	switch presence := p.presence.Load(); {
	case presence == watched:
		return false
	case presence == deleted && !isMirror(p.object.Load()):
		return true
	}
	return p.netns == nil || !p.netns.isMounted()
}

// isSettledOutside reports whether a non-member is known to hold no rules,
// which spares the sweep from entering or searching for its netns.
func (p *podRecord) isSettledOutside(o observation) bool {
	return !o.mayBeCaptured() && o.last.phase == phaseOutside && (p.netns != nil || p.lastSearch == o.searchBasis)
}

// describe returns the pod as the data plane takes it, and what will not be captured as asked. ns may be nil.
func describe(args *AmbientArgs, p *podRecord, ns *podNetns) (meshPod, []string) {
	object := p.object.Load()
	config, ignored := captureConfig(args, p.decision, object.Annotations)
	if ns != nil && !config.IPv6 && slices.ContainsFunc(ns.ips, netip.Addr.Is6) {
		ignored = append(ignored, "IPv6 capture is off, so the pod's IPv6 traffic stays outside the mesh")
	}
	return meshPod{netns: ns, capture: config, probePorts: podcapture.ProbePorts(object), Workload: ztunnelapi.Workload{
		UID:            p.uid,
		Name:           object.Name,
		Namespace:      object.Namespace,
		ServiceAccount: cmp.Or(object.Spec.ServiceAccountName, "default"),
	}}, ignored
}

// captureConfig lays a pod's annotations over the agent's settings, and describes those that it cannot read.
func captureConfig(args *AmbientArgs, decision membership.Decision, annotations map[string]string) (redirect.Config, []string) {
	return podcapture.Permitted(redirect.Config{IPv6: args.IPv6, DNS: args.DNSCapture, ProbeIPv4: args.ProbeIPv4, ProbeIPv6: args.ProbeIPv6}, annotations, decision)
}
