package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
)

var (
	memoryPerConnection = measure{Name: "memory per proxy", Unit: "kB/conn"}
	residentMemory      = measure{Name: "resident memory", Unit: "MB"}
	peakMemory          = measure{Name: "peak memory", Unit: "MB"}
)

func idleSection(o *options) section {
	s := section{
		name: "idle", about: "proxy memory for each idle connection",
		suits: func(s subject) bool { return s.isOwnProxy() || s.name == "haproxy" },
	}
	for _, n := range []int{o.connections / 10, o.connections} {
		s.trials = append(s.trials, trial{strconv.Itoa(n), func(ctx context.Context, t *testbed) (readings, error) { return runIdle(ctx, t, n) }})
	}
	return s
}

func runIdle(ctx context.Context, t *testbed, connections int) (readings, error) {
	if err := t.renew(ctx); err != nil {
		return nil, err
	}
	proxies, err := t.proxies(ctx, across)
	if err != nil {
		return nil, err
	}
	// A proxy may still be giving back what its start needed.
	if err := sleep(ctx, 2*t.options.duration); err != nil {
		return nil, err
	}
	// Code that is paged in on first use is no cost of a connection.
	before, err := proxies.memory("RssAnon")
	if err != nil {
		return nil, err
	}
	if _, err := t.openConnections(ctx, across, connections); err != nil {
		return nil, err
	}
	if err := sleep(ctx, 2*t.options.duration); err != nil {
		return nil, err
	}
	after, err := proxies.memory("RssAnon")
	return readings{memoryPerConnection: (after - before) / 1e3 / float64(connections*len(proxies))}, err
}

func restSection(o *options) section {
	const file = "rest.yaml"
	return section{
		name: "rest", about: "proxy memory at rest with many pods", suits: subject.isOwnProxy,
		trials: []trial{{strconv.Itoa(o.pods), func(ctx context.Context, t *testbed) (readings, error) {
			if _, err := os.Stat(t.manifest(file)); err != nil {
				// The client and the near server are on the node already.
				var pods strings.Builder
				for i := range o.pods - 2 {
					pods.WriteString(t.podManifest(fmt.Sprint("bench/resting-", i), local.node))
				}
				if err := os.WriteFile(t.manifest(file), []byte(pods.String()), 0o600); err != nil {
					return nil, err
				}
			}
			if err := t.sandbox.Sync(ctx); err != nil {
				return nil, err
			}
			if err := t.renew(ctx); err != nil {
				return nil, err
			}
			return t.settledMemory(ctx, local)
		}}},
		finish: func(ctx context.Context, t *testbed) error {
			return errors.Join(os.Remove(t.manifest(file)), t.sandbox.Sync(ctx))
		},
	}
}

// settledMemory waits, and then reads the memory of the proxy on a path's server node.
func (t *testbed) settledMemory(ctx context.Context, p path) (readings, error) {
	if err := sleep(ctx, 2*t.options.duration); err != nil {
		return nil, err
	}
	info, err := t.sandbox.Info(ctx)
	if err != nil {
		return nil, err
	}
	node, _ := info.Node(p.node)
	resident, residentErr := processes{node.Proxy.PID}.memory("VmRSS")
	peak, peakErr := processes{node.Proxy.PID}.memory("VmHWM")
	return readings{residentMemory: resident / 1e6, peakMemory: peak / 1e6}, errors.Join(residentErr, peakErr)
}
