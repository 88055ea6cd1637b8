package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sandbox"
)

// processes is a set of PIDs whose use of the machine is added up.
type processes []int

// cpu returns user and system time, from the scheduler's exact count.
func (pids processes) cpu() (total time.Duration, err error) {
	for _, pid := range pids {
		// This is the clock that clock_getcpuclockid(3) returns.
		clock := int32(^pid<<3 | 2)
		var now unix.Timespec
		if err := unix.ClockGettime(clock, &now); err != nil || pid == 0 {
			return 0, fmt.Errorf("the proxy with PID %d has ended", pid)
		}
		total += time.Duration(now.Nano())
	}
	return total, nil
}

// memory returns a field of /proc/PID/status, such as VmRSS, in bytes.
func (pids processes) memory(field string) (total float64, err error) {
	for _, pid := range pids {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if err != nil {
			return 0, err
		}
		_, value, _ := strings.Cut(string(status), "\n"+field+":")
		var kib float64
		if _, err := fmt.Sscan(value, &kib); err != nil {
			return 0, fmt.Errorf("reading %s of PID %d: %w", field, pid, err)
		}
		total += 1024 * kib
	}
	return total, nil
}

// underLoad runs load and returns the CPU time that a path's proxies took meanwhile.
func (t *testbed) underLoad(ctx context.Context, p path, load func() error) (time.Duration, error) {
	proxies, err := t.proxies(ctx, p)
	if err != nil {
		return 0, err
	}
	if t.options.profile && t.isMesh() && t.name != referenceSubject {
		var profiles sync.WaitGroup
		defer profiles.Wait()
		for _, node := range []string{local.node, across.node}[:len(proxies)] {
			profiles.Go(func() { t.saveProfile(ctx, node) })
		}
	}
	before, beforeErr := proxies.cpu()
	err = load()
	after, afterErr := proxies.cpu()
	return after - before, errors.Join(err, beforeErr, afterErr)
}

func (t *testbed) saveProfile(ctx context.Context, node string) {
	profile, err := t.sandbox.Get(ctx, "proxy/"+node, fmt.Sprintf("%s/debug/pprof/profile?seconds=%d", sandbox.ProxyAdminURL, t.options.seconds()))
	if err == nil {
		err = os.WriteFile(filepath.Join(t.options.out, fileName(t.trial, t.name, node)+".prof"), profile, 0o644)
	}
	if err != nil {
		note("Profiling the proxy of %s: %v", node, err)
	}
}

// addCPU records what the proxies spent on each unit of work, if there are any.
func (r readings) addCPU(m measure, spent time.Duration, unit time.Duration, work float64) readings {
	if spent > 0 {
		r[m] = float64(spent) / float64(unit) / work
	}
	return r
}
