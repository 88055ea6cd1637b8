package netns

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Pod is what is known of a pod whose namespace is sought.
type Pod struct {
	UID string
	IPs []netip.Addr
}

// Finder finds the namespaces of running pods. An empty field turns that search off.
type Finder struct {
	Dir  string // where the container runtime mounts namespaces, such as /var/run/netns
	Proc string // the host's /proc
}

// Find returns the namespace of each pod that it finds, by UID, for the caller to close. A namespace must hold one of
// its pod's IPs. Find looks in Dir first. If no namespace there has the IP, or several do, it takes the one of the
// oldest process in the pod's cgroup. On an error the map still holds what was found.
func (f Finder) Find(pods []Pod) (map[string]*NS, error) {
	found := make(map[string]*NS)
	missing := func() []Pod {
		return slices.DeleteFunc(slices.Clone(pods), func(p Pod) bool { return found[p.UID] != nil || len(p.IPs) == 0 })
	}
	var dirErr, procErr error
	if pods := missing(); f.Dir != "" && len(pods) > 0 {
		dirErr = f.searchDir(pods, found)
	}
	if pods := missing(); f.Proc != "" && len(pods) > 0 {
		procErr = f.searchProc(pods, found)
	}
	return found, errors.Join(dirErr, procErr)
}

// Addrs returns the addresses of the namespace's interfaces.
func (ns *NS) Addrs() ([]netip.Addr, error) {
	var addrs []netip.Addr
	err := ns.Do(func() error {
		list, err := net.InterfaceAddrs()
		for _, a := range list {
			if prefix, ok := a.(*net.IPNet); ok {
				ip, _ := netip.AddrFromSlice(prefix.IP)
				addrs = append(addrs, ip.Unmap())
			}
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", ns, err)
	}
	return addrs, nil
}

func (p Pod) hasAnyOf(addrs []netip.Addr) bool {
	return slices.ContainsFunc(p.IPs, func(ip netip.Addr) bool { return slices.Contains(addrs, ip.Unmap()) })
}

// inspect opens a candidate. One that has gone, is not mounted yet or is the host's gives nil and no error.
func inspect(path string) (*NS, []netip.Addr, error) {
	ns, err := Open(path)
	for _, harmless := range []error{fs.ErrNotExist, unix.ESRCH, ErrNotNamespace, ErrHost} {
		if errors.Is(err, harmless) {
			return nil, nil, nil
		}
	}
	if err != nil {
		return nil, nil, err
	}
	addrs, err := ns.Addrs()
	if err != nil {
		_ = ns.Close()
		return nil, nil, err
	}
	return ns, addrs, nil
}

func (f Finder) searchDir(pods []Pod, found map[string]*NS) error {
	entries, err := os.ReadDir(f.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	matches := make(map[string][]*NS)
	seen := make(map[ID]bool)
	for _, entry := range entries {
		ns, addrs, inspectErr := inspect(filepath.Join(f.Dir, entry.Name()))
		if err = cmp.Or(err, inspectErr); ns == nil {
			continue
		}
		defer ns.Close()
		if seen[ns.id] {
			continue
		}
		seen[ns.id] = true
		for _, pod := range pods {
			if pod.hasAnyOf(addrs) {
				matches[pod.UID] = append(matches[pod.UID], ns)
			}
		}
	}
	// Two pods claim one namespace when an IP has been reused and the older pod's status lags.
	claims := make(map[ID]int)
	for _, list := range matches {
		for _, ns := range list {
			claims[ns.id]++
		}
	}
	for uid, list := range matches {
		if len(list) > 1 || claims[list[0].id] > 1 {
			continue
		}
		ns, dupErr := list[0].Dup()
		if err = cmp.Or(err, dupErr); ns != nil {
			found[uid] = ns
		}
	}
	return err
}

func (f Finder) searchProc(pods []Pod, found map[string]*NS) error {
	entries, err := os.ReadDir(f.Proc)
	byUID := make(map[string]Pod, len(pods))
	for _, pod := range pods {
		byUID[bareUID(pod.UID)] = pod
	}
	type process struct {
		dir     string
		pod     Pod
		started uint64
	}
	var processes []process
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err != nil {
			continue
		}
		// A process that ends meanwhile has no files, and so no pod.
		dir := filepath.Join(f.Proc, entry.Name())
		cgroup, _ := os.ReadFile(filepath.Join(dir, "cgroup"))
		uid := podOfCgroup(string(cgroup))
		if pod, ok := byUID[uid]; ok && uid != "" {
			stat, _ := os.ReadFile(filepath.Join(dir, "stat"))
			if started, ok := startTime(stat); ok {
				processes = append(processes, process{dir, pod, started})
			}
		}
	}
	slices.SortStableFunc(processes, func(a, b process) int { return cmp.Compare(a.started, b.started) })

	claimed := make(map[ID]bool)
	for _, ns := range found {
		claimed[ns.id] = true
	}
	for _, p := range processes {
		if found[p.pod.UID] != nil {
			continue
		}
		ns, addrs, inspectErr := inspect(filepath.Join(p.dir, "ns/net"))
		if err = cmp.Or(err, inspectErr); ns == nil {
			continue
		}
		// A process may be visiting another pod's namespace, or have made one of its own.
		if claimed[ns.id] || !p.pod.hasAnyOf(addrs) {
			_ = ns.Close()
			continue
		}
		found[p.pod.UID], claimed[ns.id] = ns, true
	}
	return err
}

// The systemd driver writes a UID with underscores, and a static pod's UID has no separators.
var cgroupPod = regexp.MustCompile(`[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})\b`)

// podOfCgroup returns the bare UID that the lines of a cgroup file agree on, or "".
func podOfCgroup(file string) string {
	var uid string
	for line := range strings.Lines(file) {
		// The last match is ours when the node is itself a pod.
		if all := cgroupPod.FindAllStringSubmatch(line, -1); all != nil {
			next := bareUID(all[len(all)-1][1])
			if uid != "" && uid != next {
				return ""
			}
			uid = next
		}
	}
	return uid
}

func bareUID(uid string) string {
	return strings.ReplaceAll(strings.ReplaceAll(uid, "-", ""), "_", "")
}

// startTime reads field 22 of a stat file. Field 2, the command, may itself hold spaces and parentheses.
func startTime(stat []byte) (uint64, bool) {
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 20 {
		return 0, false
	}
	ticks, err := strconv.ParseUint(string(fields[19]), 10, 64)
	return ticks, err == nil
}
