package ambient

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/sys/version"
)

// Status reports on the node. It reads each pod's rules and sockets afresh, and changes nothing.
func (s *Server) Status() *status.Node {
	node := &status.Node{
		Name:       s.args.NodeName,
		Version:    version.String(),
		Revision:   s.args.Membership.Revision,
		Membership: new(s.args.Membership),
		Backend:    string(s.Dataplane.Backend()),
		RepairMode: string(s.args.RepairMode),
		Ready:      s.Ready() == nil,
		Proxies:    s.Dataplane.Proxies(),
		Pods:       []status.Pod{},

		TellsKubelet: s.Dataplane.tellsKubelet() == nil,
	}
	if err := errors.Join(s.canEnroll(), errors.Join(s.client.Problems()...)); err != nil {
		node.Problems = strings.Split(err.Error(), "\n")
	}
	var mu sync.Mutex
	s.Handlers.pods.each(s.Handlers.pods.all(), func(p *podRecord) {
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
	}
	add := func(fault status.Fault) {
		// The last reconciliation may have met the same fault, and put it in a context.
		known := func(f status.Fault) bool { return f.Code == fault.Code && strings.HasSuffix(f.Message, fault.Message) }
		if fault.Code != "" && !slices.ContainsFunc(report.Faults, known) {
			report.Faults, report.Problems = append(report.Faults, fault), append(report.Problems, fault.Message)
		}
	}
	add(last.fault)
	pod, ignored := describe(h.args, p, p.netns)
	if p.decision.Member {
		for _, message := range ignored {
			add(status.Fault{Code: status.IncompleteCapture, Message: message})
		}
	}
	for _, err := range h.dataplane.report(pod, &report) {
		add(faultOf(err))
	}
	// Rules that could not be read are not known to be wrong.
	if report.State == status.StateEnrolled && (report.Rules == status.RulesAbsent || report.Rules == status.RulesDiffer) {
		report.State = status.StateBroken
	}
	return report
}
