package netns

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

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
// its pod's IPs. Find looks in Dir first. If no namespace there has the IP, or several do, or only another pod's
// processes are in it, Find takes the namespace of the oldest process in the pod's cgroup. On an error the map still
// holds what was found.
func (f Finder) Find(pods []Pod) (map[string]*NS, error) {
	found := make(map[string]*NS)
	pods = slices.DeleteFunc(slices.Clone(pods), func(p Pod) bool { return len(p.IPs) == 0 })
	if len(pods) == 0 {
		return found, nil
	}
	var processes []process
	var procErr, dirErr error
	if f.Proc != "" {
		processes, procErr = podProcesses(f.Proc)
	}
	if f.Dir != "" {
		dirErr = f.searchDir(pods, processes, found)
	}
	return found, errors.Join(dirErr, procErr, searchProcesses(pods, processes, found))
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

func (f Finder) searchDir(pods []Pod, processes []process, found map[string]*NS) error {
	entries, err := os.ReadDir(f.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	matches := make(map[string][]*NS)
	seen := make(map[ID]bool)
	for _, entry := range entries {
		ns, addrs, inspectErr := inspect(filepath.Join(f.Dir, entry.Name()))
		err = cmp.Or(err, inspectErr)
		if ns == nil {
			continue
		}
		defer ns.Close()
		if seen[ns.id] {
			continue
		}
		seen[ns.id] = true
		for _, pod := range pods {
			// After a reboot, the IP in a pod's status may be another pod's by now.
			if pod.hasAnyOf(addrs) && !belongsToAnother(ns.id, pod, processes) {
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
		err = cmp.Or(err, dupErr)
		if ns != nil {
			found[uid] = ns
		}
	}
	return err
}

func searchProcesses(pods []Pod, processes []process, found map[string]*NS) (err error) {
	byUID := make(map[string]Pod, len(pods))
	for _, pod := range pods {
		byUID[bareUID(pod.UID)] = pod
	}
	claimed := make(map[ID]bool)
	for _, ns := range found {
		claimed[ns.id] = true
	}
	for _, p := range processes {
		pod, sought := byUID[p.pod]
		if !sought || found[pod.UID] != nil {
			continue
		}
		ns, addrs, inspectErr := inspect(p.path)
		err = cmp.Or(err, inspectErr)
		if ns == nil {
			continue
		}
		// A process may be visiting another pod's namespace, or have made one of its own.
		if claimed[ns.id] || !pod.hasAnyOf(addrs) {
			_ = ns.Close()
			continue
		}
		found[pod.UID], claimed[ns.id] = ns, true
	}
	return err
}
