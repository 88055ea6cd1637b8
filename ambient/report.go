package ambient

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/sys/version"
	"github.com/ambientd/ambientd/netns/redirect"
)

// Status reports on the node. It reads each pod's rules and sockets afresh, and changes nothing.
func (s *Server) Status() *status.Node {
	node := &status.Node{
		Name:       s.args.NodeName,
		Version:    version.String(),
		Revision:   s.args.Membership.Revision,
		Backend:    string(s.Dataplane.Backend()),
		RepairMode: string(s.args.RepairMode),
		Ready:      s.Ready() == nil,
		Proxies:    s.Dataplane.Proxies(),
		Pods:       []status.Pod{},
	}
	if err := errors.Join(s.canEnroll(), errors.Join(s.Handlers.client.Problems()...)); err != nil {
		node.Problems = strings.Split(err.Error(), "\n")
	}
	var mu sync.Mutex
	eachPod(s.Handlers.all(), func(p *podRecord) {
		pod := s.Handlers.report(p)
		mu.Lock()
		defer mu.Unlock()
		node.Pods = append(node.Pods, pod)
	})
	slices.SortFunc(node.Pods, func(a, b status.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
	})
	return node
}

func (h *K8sHandlers) report(p *podRecord) status.Pod {
	object, last := p.object.Load(), p.last()
	report := status.Pod{
		Namespace:  object.Namespace,
		Name:       object.Name,
		UID:        p.uid,
		IPs:        statusIPs(object),
		Membership: p.decision,
		State:      last.state,
		Annotation: object.Annotations[status.Annotation],
		Rules:      status.RulesUnknown,
		Served:     h.dataplane.zds.Served(p.uid) == nil,
	}
	if last.problem != "" {
		report.Problems = append(report.Problems, last.problem)
	}
	pod, warnings := h.describe(p)
	if p.decision.Member {
		report.Problems = append(report.Problems, warnings...)
	}
	if p.sandbox == nil {
		return report
	}
	report.Netns, report.IPs, report.NeedsRestart = pod.netns.String(), pod.ips, p.sandbox.legacy
	if report.NeedsRestart {
		report.Problems = append(report.Problems, needsRestart)
	}
	if err := h.dataplane.observe(pod, &report); err != nil && err.Error() != last.problem {
		report.Problems = append(report.Problems, err.Error())
	}
	if report.State == status.StateEnrolled && report.Rules != status.RulesCorrect {
		report.State = status.StateBroken
	}
	return report
}

// observe fills in what the kernel holds in the pod.
func (d *MeshDataplane) observe(pod meshPod, report *status.Pod) error {
	held, err := d.rules.Inspect(pod.netns)
	if err != nil {
		return err
	}
	report.Backend = string(held.Backend)

	ports, err := redirect.Listening(pod.netns)
	if err != nil {
		return err
	}
	report.Listening = d.complete(ports, pod.capture)
	for _, socket := range ports.Proxy {
		report.Listeners = append(report.Listeners, fmt.Sprint(socket.Protocol, " ", socket.Local))
	}
	slices.Sort(report.Listeners)
	report.Listeners = slices.Compact(report.Listeners)
	if held.Backend == "" {
		report.Rules = status.RulesAbsent
		return nil
	}

	sockets, err := redirect.Uncaptured(pod.netns, pod.capture)
	if err != nil {
		return err
	}
	report.PlaintextConnections = len(sockets)
	for _, socket := range sockets[:min(len(sockets), status.MaxPlaintext)] {
		report.Plaintext = append(report.Plaintext, status.Connection{Local: socket.Local, Remote: socket.Remote})
	}

	switch err = d.rules.Verify(pod.netns, pod.capture); {
	case err == nil:
		report.Rules = status.RulesCorrect
	case errors.Is(err, redirect.ErrDrift):
		report.Rules = status.RulesDiffer
	}
	return err
}
