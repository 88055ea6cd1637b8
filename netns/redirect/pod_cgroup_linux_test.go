package redirect

import "testing"

func TestThePodsCgroupIsFoundOnlyWhereItLeavesTheNodeOut(t *testing.T) {
	for _, c := range []struct{ own, first, want string }{
		{"0::/kubepods/besteffort/pod1/abc\n", "0::/init.scope\n", "/kubepods"},
		{"1:name=systemd:/x\n0::/kubepods.slice/kubepods-burstable.slice/cri-containerd-1.scope\n", "0::/\n", "/kubepods.slice"},
		{"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1.slice/a.scope\n", "0::/init.scope\n", "/kubelet.slice/kubelet-kubepods.slice"},
		{"0::/kubepods/pod1/node/kubepods/pod2/abc\n", "0::/kubepods/pod1/node/init\n", "/kubepods/pod1/node/kubepods"},
		{"0::/kubepods/pod1/node/agent\n", "0::/kubepods/pod1/node/init\n", ""},
		{"0::/../../kubepods/pod1/abc\n", "0::/\n", ""},
		{"0::/system.slice/ambientd.service\n", "0::/init.scope\n", ""},
		{"4:cpu:/kubepods/pod1/abc\n", "4:cpu:/\n", ""},
		{"0::/kubepods/pod1/abc\n", "", ""},
	} {
		if got := podRoot(c.own, c.first); got != c.want {
			t.Errorf("in %q, with the node's first process in %q: got %q, want %q", c.own, c.first, got, c.want)
		}
	}
}
