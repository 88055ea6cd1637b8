package ambient

import (
	"strings"
	"testing"

	"github.com/ambientd/ambientd/ambient/internal/tripwire"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns/redirect"
)

// sweepOnceAfter damages a pod that sweeps pass over, on a node that makes none of its own.
func (p *testPod) sweepOnceAfter(damage func()) {
	h := p.n.server.Handlers
	expect.Eventually(p.n.t, "the sweep takes its short cut", func() bool {
		p.n.settle()
		return h.isUndisturbed(h.pods.record(p.uid))
	})
	damage()
	h.sweep()
}

func TestOneSweepFindsALostDNSSocket(t *testing.T) {
	if !tripwire.SeesUDP() {
		t.Skip("the kernel cannot list UDP sockets")
	}
	n := runningNode(t, withoutSweep)
	p := n.enrolledPod("web")
	p.sweepOnceAfter(func() { expect.NoError(t, n.proxy.served()[p.uid].dns.Close()) })
	p.awaitEvent("CaptureRepaired", "does not listen")
	expect.Equal(t, "a lookup", p.lookUp(), proxyDNS)
}

func TestOneSweepFindsAChangeToASysctlThatEBPFDependsOn(t *testing.T) {
	nstest.NeedRealRoot(t)
	n := runningNode(t, withoutSweep, func(a *AmbientArgs) { a.Backend = redirect.EBPF })
	for _, name := range []string{"accept_local", "route_localnet"} {
		p := n.enrolledPod(strings.ReplaceAll(name, "_", "-"))
		p.sweepOnceAfter(func() { nstest.Sysctl(t, p.ns, "net/ipv4/conf/lo/"+name, "0") })
		p.awaitEvent("CaptureRepaired", name+" is off")
		p.awaitEnrolled()
	}
	p := n.enrolledPod("vpn")
	p.sweepOnceAfter(func() { nstest.Sysctl(t, p.ns, "net/ipv4/conf/all/src_valid_mark", "1") })
	expect.Eventually(t, "the pod has moved to nftables", func() bool { return p.report().Backend == "nftables" })
}
