package soak

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/ambientd/ambientd/internal/sandbox"
)

// usage is what the parts on one node hold.
type usage struct {
	HeapKiB, Goroutines, ProxyDescriptors, AgentDescriptors int
}

func descriptors(t *testing.T, p sandbox.Process) int {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID))
	if err != nil {
		t.Fatal(err)
	}
	return len(entries)
}

// idleUsage waits until the proxies have no connection or tunnel left.
func (s *soak) idleUsage() map[string]usage {
	all := map[string]usage{}
	for _, node := range s.m.Info().Nodes {
		s.m.Eventually("the proxy on "+node.Name+" to be idle", func() error {
			if n := s.m.Metric(node.Name, "ambientd_proxy_connections"); n > 0 {
				return fmt.Errorf("it has %v connections", n)
			}
			return nil
		})
		for range 2 { // a sync.Pool survives one collection
			s.m.Get("proxy/"+node.Name, "http://127.0.0.1:15000/debug/pprof/heap?gc=1")
		}
		all[node.Name] = usage{
			HeapKiB:          int(s.m.Metric(node.Name, "go_memstats_heap_alloc_bytes")) >> 10,
			Goroutines:       int(s.m.Metric(node.Name, "go_goroutines")),
			ProxyDescriptors: descriptors(s.t, node.Proxy), AgentDescriptors: descriptors(s.t, node.Agent),
		}
	}
	return all
}

// awaitUsage allows for one more enrolled pod, which flip/app may now be, and
// for the requests that measure.
func (s *soak) awaitUsage(baseline map[string]usage) {
	var last map[string]usage
	s.m.Eventually("a return to the baseline", func() (err error) {
		last = s.idleUsage()
		for node, now := range last {
			if before := baseline[node]; now.HeapKiB > before.HeapKiB+2048 || now.Goroutines > before.Goroutines+8 ||
				now.ProxyDescriptors > before.ProxyDescriptors+12 || now.AgentDescriptors > before.AgentDescriptors+12 {
				err = errors.Join(err, fmt.Errorf("%s holds %+v, and held %+v", node, now, before))
			}
		}
		return err
	})
	s.t.Logf("before: %+v", baseline)
	s.t.Logf("after:  %+v", last)
}
