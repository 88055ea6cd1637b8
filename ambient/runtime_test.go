package ambient

import (
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func ofRuntimeClass(name string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { pod.Spec.RuntimeClassName = &name }
}

func TestAPodOfARuntimeClassWithItsOwnKernelStaysOutsideAndIsToldWhy(t *testing.T) {
	n := runningNode(t)
	for _, class := range []string{"gvisor", "runsc", "kata-qemu"} {
		p := n.startPod("mesh/"+class, ofRuntimeClass(class))
		p.awaitEvent("CannotEnroll", "runtime class "+class)
		p.awaitOutside()
		expect.Equal(t, "the reason", p.report().Membership.Reason, membership.OwnKernel)
	}
	n.enrolledPod("gpu", ofRuntimeClass("nvidia"))
	for _, lookalike := range []string{"katana", "no-gvisor", "runsc-hostnet"} {
		n.enrolledPod(lookalike, ofRuntimeClass(lookalike))
	}
}

// Each runtime does this to the interface after CNI ADD, and before the kubelet reports the pod's address.
func TestAPodWhoseRuntimeTakesOverItsInterfaceIsNotCalledEnrolled(t *testing.T) {
	for runtime, takeOver := range map[string]func(eth0 netlink.Link) error{
		"gVisor": func(eth0 netlink.Link) error {
			addrs, err := netlink.AddrList(eth0, netlink.FAMILY_V4)
			if err != nil {
				return err
			}
			return netlink.AddrDel(eth0, &addrs[0])
		},
		"Kata": func(eth0 netlink.Link) error {
			const lo = 1
			index := eth0.Attrs().Index
			if err := netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_INGRESS}}); err != nil {
				return err
			}
			return netlink.FilterAdd(&netlink.U32{
				FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.MakeHandle(0xffff, 0), Protocol: unix.ETH_P_ALL},
				Actions:     []netlink.Action{netlink.NewMirredAction(lo)},
			})
		},
	} {
		t.Run(runtime, func(t *testing.T) {
			n := runningNode(t)
			p := n.createPod("mesh/web", ofRuntimeClass("hardened")).newNetns()
			expect.NoError(t, p.add())
			nstest.Do(t, p.ns, func() error {
				eth0, err := netlink.LinkByName("eth0")
				if err != nil {
					return err
				}
				return takeOver(eth0)
			})
			p.reportRunning().awaitEvent("CannotEnroll", "network stack of its own")
			p.awaitAnnotation("")
			expect.Equal(t, "served", n.proxy.serves(p), false)
			expect.Equal(t, "the state", p.report().State, status.StateOutside)
			expect.Equal(t, "the reason", p.report().Membership.Reason, membership.OwnKernel)
			expect.NoError(t, n.server.Handlers.Check(t.Context(), p.call))

			n.restart()
			n.awaitProxy()
			n.settle()
			expect.Equal(t, "the annotation under the next agent", p.annotation(), "")
		})
	}
}

func TestAPodThatSkippedThePluginLosesTheConnectionsThatItOpenedMeanwhile(t *testing.T) {
	n := runningNode(t)
	p := n.createPod("mesh/web")
	n.settle()
	early := p.newNetns().openConnection()
	p.reportRunning().awaitEvent("ConnectionsReset", ": 1")
	if got := echo(early); !strings.Contains(got, "read") && got != "EOF" {
		t.Fatalf("the early connection gave %q", got)
	}
	expect.Equal(t, "a connection made since", echo(p.openConnection()), "still here")
}

func TestAGVisorPodThatAnEarlierAgentAnnotatedIsFreed(t *testing.T) {
	n := newNode(t)
	p := n.runningPod("mesh/web", ofRuntimeClass("gvisor"), annotated(status.Annotation, status.Enabled))
	nstest.Do(t, p.ns, func() error { return deleteLink("eth0") })
	n.startAll()
	p.awaitEvent("CannotEnroll", "runtime class gvisor")
	p.awaitAnnotation("")
}

func TestAPodThatSkippedThePluginAtBootLosesItsEarlyConnections(t *testing.T) {
	n := runningNode(t)
	p := n.enrolledPod("web")
	n.reboot(p)
	p.newNetns().openConnection()
	n.startAll()
	p.awaitEvent("ConnectionsReset", ": 1")
}
