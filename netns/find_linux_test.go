package netns_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

const uidA, uidB = "0b5f3a52-7c1e-4d0a-9f65-3f2a9c7d1e01", "1c6f3a52-7c1e-4d0a-9f65-3f2a9c7d1e02"

func withIP(t *testing.T, cidr string) *netns.NS {
	ns := nstest.New(t)
	nstest.Veth(t, nstest.End{NS: ns, Addrs: []string{cidr}}, nstest.End{NS: nstest.New(t)})
	return ns
}

func pod(uid, ip string) netns.Pod {
	return netns.Pod{UID: uid, IPs: []netip.Addr{netip.MustParseAddr(ip)}}
}

func finds(t *testing.T, f netns.Finder, want map[string]netns.ID, pods ...netns.Pod) {
	t.Helper()
	found, err := f.Find(pods)
	got := map[string]netns.ID{}
	for uid, ns := range found {
		got[uid] = ns.ID()
		if err := ns.Close(); err != nil {
			t.Error(err)
		}
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("Find: %v (-want +got):\n%s", err, diff)
	}
}

func write(t *testing.T, path, text string) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

// addProcess lays out what /proc shows of a pod's process. A test cannot make real cgroups without root.
func addProcess(t *testing.T, proc string, pid, started int, uid string, ns *netns.NS) {
	dir := filepath.Join(proc, fmt.Sprint(pid))
	write(t, dir+"/cgroup", "0::/../../kubepods-pod"+strings.ReplaceAll(uid, "-", "_")+".slice/cri-containerd-1a2b.scope\n")
	write(t, dir+"/stat", fmt.Sprintf("%d (a) b) S%s %d 0\n", pid, strings.Repeat(" 0", 18), started))
	write(t, dir+"/ns/mnt", "")
	if err := os.Symlink(fmt.Sprint("/proc/self/fd/", ns.FD()), dir+"/ns/net"); err != nil {
		t.Fatal(err)
	}
}

func TestFindByAddressInTheRuntimesDirectory(t *testing.T) {
	f := netns.Finder{Dir: t.TempDir()}
	a, b := withIP(t, "10.0.0.2/24"), withIP(t, "fd00::3/64")
	for _, ns := range []*netns.NS{a, b, nstest.Host(t)} {
		nstest.Mount(t, ns, f.Dir)
	}
	write(t, f.Dir+"/not-mounted-yet", "")
	finds(t, f, map[string]netns.ID{uidA: a.ID(), uidB: b.ID()},
		pod(uidA, "10.0.0.2"), pod(uidB, "fd00::3"), pod("gone", "10.0.0.4"), netns.Pod{UID: "no-ip"})
	finds(t, netns.Finder{Dir: f.Dir + "/missing"}, map[string]netns.ID{}, pod(uidA, "10.0.0.2"))
}

func TestProcessesSettleWhatAddressesCannot(t *testing.T) {
	f := netns.Finder{Dir: t.TempDir(), Proc: t.TempDir()}
	a, twin, other := withIP(t, "10.0.0.2/24"), withIP(t, "10.0.0.2/24"), withIP(t, "10.0.0.3/24")
	nstest.Mount(t, a, f.Dir)
	addProcess(t, f.Proc, 10, 1, uidA, nstest.Host(t))
	addProcess(t, f.Proc, 11, 2, uidA, other)
	addProcess(t, f.Proc, 12, 9, uidA, twin)
	addProcess(t, f.Proc, 13, 3, uidA, a)
	want := map[string]netns.ID{uidA: a.ID()}

	finds(t, netns.Finder{Proc: f.Proc}, want, pod(uidA, "10.0.0.2"))
	finds(t, f, want, pod(uidA, "10.0.0.2"), pod(uidB, "10.0.0.2"))
	finds(t, f, map[string]netns.ID{}, pod(uidB, "10.0.0.2"))
	nstest.Mount(t, twin, f.Dir)
	finds(t, f, want, pod(uidA, "10.0.0.2"))
	finds(t, netns.Finder{Dir: f.Dir}, map[string]netns.ID{}, pod(uidA, "10.0.0.2"))
}
