package netns

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// process is a process in a pod's cgroup.
type process struct {
	pod     string // the bare UID
	path    string // of its network namespace
	ns      ID
	started uint64
}

// podProcesses lists the processes of other pods than the caller's own, oldest first.
func podProcesses(proc string) ([]process, error) {
	// A process that ends meanwhile has no files, and so no pod.
	read := func(pid, name string) []byte {
		data, _ := os.ReadFile(filepath.Join(proc, pid, name))
		return data
	}
	own := podOfCgroup(string(read("self", "cgroup")))
	entries, err := os.ReadDir(proc)
	var processes []process
	for _, entry := range entries {
		pid := entry.Name()
		if _, err := strconv.Atoi(pid); err != nil {
			continue
		}
		p := process{pod: podOfCgroup(string(read(pid, "cgroup"))), path: filepath.Join(proc, pid, "ns/net")}
		if p.pod == "" || p.pod == own {
			continue
		}
		var st unix.Stat_t
		if unix.Stat(p.path, &st) == nil {
			p.ns = ID{Dev: st.Dev, Ino: st.Ino}
		}
		var alive bool
		p.started, alive = startTime(read(pid, "stat"))
		if alive {
			processes = append(processes, p)
		}
	}
	slices.SortStableFunc(processes, func(a, b process) int { return cmp.Compare(a.started, b.started) })
	return processes, err
}

// belongsToAnother reports whether a namespace has processes of other pods, and none of this one.
func belongsToAnother(ns ID, pod Pod, processes []process) bool {
	uid := bareUID(pod.UID)
	return slices.ContainsFunc(processes, func(p process) bool { return p.ns == ns }) &&
		!slices.ContainsFunc(processes, func(p process) bool { return p.ns == ns && p.pod == uid })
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
