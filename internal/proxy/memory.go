package proxy

import (
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// totalBuffered returns how many bytes may wait in the whole proxy. The other
// half of a cgroup's limit is for the mesh's records, and the connections themselves.
func totalBuffered(configured int) int64 {
	if configured > 0 {
		return int64(configured)
	}
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine) // It fails only for a bad pointer.
	return min(cgroupLimit(os.DirFS("/"))/2, int64(machine.Totalram)*int64(machine.Unit)/4)
}

// cgroupLimit returns the lowest memory limit of the process's cgroup and of
// those above it, or MaxInt64 if there is none to be seen.
func cgroupLimit(root fs.FS) int64 {
	limit := int64(math.MaxInt64)
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		mount, file := "sys/fs/cgroup", "memory.max"
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
		} else if controllers != "" {
			continue
		}
		// A container may have its own cgroup mounted as the top, whatever its path is.
		for dir := filepath.Join("/", group); ; dir = filepath.Dir(dir) {
			text, _ := fs.ReadFile(root, filepath.Join(mount, dir, file))
			if n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				limit = min(limit, n)
			}
			if dir == "/" {
				break
			}
		}
	}
	return limit
}
