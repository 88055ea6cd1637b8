package sandbox

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestRequestedIPs(t *testing.T) {
	for _, test := range []struct{ podIP, podIPs, want string }{
		{"", "", "[]"},
		{"10.0.0.1", "", "[10.0.0.1]"},
		{"fd00::1", "fd00::1 10.0.0.1", "[fd00::1 10.0.0.1]"},
		{"", "10.0.0.1", "[10.0.0.1]"},
		{"10.0.0.1", "10.0.0.2", "same family"},
		{"127.0.0.1", "", "not a unicast"},
		{"::ffff:10.0.0.1", "", "not a unicast"},
		{"web", "", "not a unicast"},
		{"172.30.7.2", "", "keeps for nodes"},
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{PodIP: test.podIP}}
		for _, ip := range strings.Fields(test.podIPs) {
			pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: ip})
		}
		if got := fmt.Sprint(requestedIPs(pod)); !strings.Contains(got, test.want) {
			t.Errorf("%q and %q gave %s, want %s", test.podIP, test.podIPs, got, test.want)
		}
	}
}

func TestAFullNodeBorrowsTheNextRange(t *testing.T) {
	taken := map[netip.Addr]bool{netip.MustParseAddr("fd00:10:244:1::2"): true}
	var ips []netip.Addr
	for range 253 {
		var err error
		if ips, err = (addressPlan{ipv6: true}).pod(1, func(ip netip.Addr) bool { return taken[ip] }); err != nil {
			t.Fatal(err)
		}
		taken[ips[0]] = true
	}
	if got, want := fmt.Sprint(ips), "[10.244.2.2 fd00:10:244:2::2]"; got != want {
		t.Errorf("the last pod got %s, want %s", got, want)
	}
}
