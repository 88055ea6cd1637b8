package netns

import (
	"strings"
	"testing"
)

const bare = "0b5f3a527c1e4d0a9f653f2a9c7d1e01"

var cgroups = map[string]string{
	"0::/kubepods/burstable/pod0b5f3a52-7c1e-4d0a-9f65-3f2a9c7d1e01/1a2b\n":                                   bare,
	"0::/../../kubepods-besteffort-pod0b5f3a52_7c1e_4d0a_9f65_3f2a9c7d1e01.slice/cri-containerd-1a2b.scope\n": bare,
	"2:cpu:/kubepods/pod" + bare + "/1a2b\n1:name=systemd:/\n":                                                bare,
	"0::/pod" + strings.Repeat("f", 32) + "/node/kubepods/pod" + bare + "/1a2b\n":                             bare,
	"2:cpu:/pod" + bare + "/1a2b\n1:pids:/pod" + strings.Repeat("f", 32) + "/1a2b\n":                          "",
	"0::/pod" + bare + "ff/1a2b\n":          "",
	"0::/system.slice/containerd.service\n": "",
}

func TestCgroupNamesThePod(t *testing.T) {
	for file, want := range cgroups {
		if got := podOfCgroup(file); got != want {
			t.Errorf("podOfCgroup(%q) = %q, want %q", file, got, want)
		}
	}
}

func FuzzKernelText(f *testing.F) {
	for file := range cgroups {
		f.Add([]byte(file))
	}
	f.Add([]byte("1 (a) b) S" + strings.Repeat(" 7", 30)))
	f.Fuzz(func(t *testing.T, data []byte) {
		if uid := podOfCgroup(string(data)); uid != "" && len(uid) != len(bare) {
			t.Errorf("UID %q", uid)
		}
		startTime(data)
	})
}
