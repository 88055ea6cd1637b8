package ambient

import (
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARereadFindsWhatTheKernelDoesNotAnnounce(t *testing.T) {
	n := runningNode(t, withoutSweep)
	p, h := n.enrolledPod("web"), n.server.Handlers
	record := h.pods.record(p.uid)
	// passesReread makes one due, and reports whether the pod gets by without a full check.
	passesReread := func() bool {
		record.lock()
		defer record.unlock()
		record.netns.rereadAt = time.Time{}
		return h.dataplane.isUndisturbed(p.uid, record.netns)
	}
	expect.Eventually(t, "a quiet pod passes", func() bool { n.settle(); return passesReread() })

	// The proxy's dials must now meet the pod's own NAT rules.
	p.iptables("iptables-legacy", "-t nat -A PREROUTING -p tcp --dport 81 -j REDIRECT --to-ports 8080")
	record.lock()
	full := h.dataplane.rules.Verify(record.netns.NS, *record.netns.written)
	record.unlock()
	if full == nil {
		t.Skip("this kernel gives capture nothing to do about a pod's own NAT")
	}
	expect.Equal(t, "a pod with a new legacy table passes", passesReread(), false)
	h.sweep()
	expect.Eventually(t, "capture has followed", passesReread)
}
