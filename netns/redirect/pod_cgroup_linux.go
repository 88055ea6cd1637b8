package redirect

// The kubelet and a hostNetwork pod share the node's network, but only the pod's sockets belong to the cgroup
// under which the kubelet puts all pods.

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// podCgroup is that cgroup, in the unified hierarchy.
type podCgroup struct {
	path string
	// view is the node's cgroup namespace, in which the kernel must be given the path.
	view *os.File
}

// findPodCgroup goes by the caller's own cgroup, so it finds nothing unless that is a pod's. It also tries whether
// the kernel has the match.
func findPodCgroup(ns *netns.NS, proc string) (*podCgroup, error) {
	view, err := os.Open(filepath.Join(proc, "1/ns/cgroup"))
	if err != nil {
		return nil, err
	}
	g := &podCgroup{view: view}
	err = ns.Do(func() error {
		return g.inView(func() error {
			own, ownErr := os.ReadFile("/proc/thread-self/cgroup")
			first, firstErr := os.ReadFile(filepath.Join(proc, "1/cgroup"))
			if g.path = podRoot(string(own), string(first)); g.path == "" {
				return cmp.Or(ownErr, firstErr, errors.New("this process is in no pod's cgroup of the unified hierarchy"))
			}
			taken, err := try(ns, nft.Table{ID: trialTableID, Chains: []nft.Chain{{
				Name: "trial", Hook: nft.Hook{Type: "filter", Point: unix.NF_INET_POST_ROUTING}, Rules: []nft.Rule{accept(), g.holds(true)},
			}}})
			if err == nil && !taken {
				err = errors.New("the kernel lacks xt_cgroup or nft_compat")
			}
			return err
		})
	})
	if err != nil {
		return nil, errors.Join(err, view.Close())
	}
	return g, nil
}

// The cgroupfs driver calls it kubepods, and the systemd driver kubepods.slice or PARENT-kubepods.slice. The
// last is ours when the node is itself a pod.
var (
	unifiedCgroup = regexp.MustCompile(`(?m)^0::(.*)$`)
	underPodRoot  = regexp.MustCompile(`^(.*/(?:[^/]*-)?kubepods(?:\.slice)?)/`)
)

// podRoot reads the cgroup files of a pod's process and of the node's first. It returns "" if the node's own processes would match too.
func podRoot(own, first string) string {
	pathIn := func(file string) string {
		if m := unifiedCgroup.FindStringSubmatch(file); m != nil {
			return m[1] + "/"
		}
		return ""
	}
	m := underPodRoot.FindStringSubmatch(pathIn(own))
	if m == nil || len(m[1]) >= maxCgroupPath || strings.Contains(m[1], "/..") || pathIn(first) == "" || strings.HasPrefix(pathIn(first), m[0]) {
		return ""
	}
	return m[1]
}

// inView runs f in the node's cgroup namespace. The caller has locked its thread.
func (g *podCgroup) inView(f func() error) error {
	if g == nil {
		return f()
	}
	own, err := os.Open("/proc/thread-self/ns/cgroup")
	if err != nil {
		return err
	}
	defer own.Close()
	if err := unix.Setns(int(g.view.Fd()), unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("enter the node's cgroup namespace: %w", err)
	}
	return errors.Join(f(), unix.Setns(int(own.Fd()), unix.CLONE_NEWCGROUP))
}

const maxCgroupPath = 512

// holds matches the packets of pods' sockets, or those of the others. nftables' own match does not work after routing.
func (g *podCgroup) holds(inside bool) nft.Rule {
	if g == nil {
		return nil
	}
	// struct xt_cgroup_info_v2: four flags, the path, and room for a pointer.
	const hasPath, invertPath, path = 0, 2, 4
	info := make(xt.Unknown, path+maxCgroupPath+12)
	info[hasPath] = 1
	if !inside {
		info[invertPath] = 1
	}
	copy(info[path:], g.path)
	return nft.Rule{&expr.Match{Name: "cgroup", Rev: 2, Info: &info}}
}
