package main

import (
	"context"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sandbox"
)

var (
	longestStall      = measure{Name: "longest stall", Unit: "ms"}
	lostConnections   = measure{Name: "connections reset", Unit: "count"}
	failedConnections = measure{Name: "new ones failed", Unit: "count"}
)

const (
	busyConnections = 32
	probeInterval   = 5 * time.Millisecond
	dialInterval    = 20 * time.Millisecond
	// deadAfter is how long a connection may be silent before it counts as lost.
	deadAfter = 30 * time.Second
)

func upgradeSection(o *options) section {
	return section{
		name: "upgrade", about: "stalls and resets while both proxies are replaced", suits: subject.isOwnProxy,
		trials: []trial{{strconv.Itoa(o.connections), runUpgrade}},
	}
}

func runUpgrade(ctx context.Context, t *testbed) (readings, error) {
	conns, err := t.openConnections(ctx, across, t.options.connections)
	if err != nil {
		return nil, err
	}
	upgrading, upgraded := context.WithCancel(ctx)
	var probes sync.WaitGroup
	stalls := make([]time.Duration, min(busyConnections, len(conns)))
	for i := range stalls {
		// Spreading them out puts them in many tunnels.
		probes.Go(func() { stalls[i] = longestRoundTrip(upgrading, conns[i*len(conns)/len(stalls)]) })
	}
	failed := 0
	probes.Go(func() {
		for sleep(upgrading, dialInterval) == nil {
			attempt, cancel := context.WithTimeout(ctx, deadAfter)
			if _, err := t.dialEcho(attempt, across); err != nil {
				failed++
			}
			cancel()
		}
	})
	err = t.sandbox.Restart(ctx, sandbox.Proxy, sandbox.RestartOptions{})
	upgraded()
	probes.Wait()
	if err != nil {
		return nil, err
	}

	lost, message := 0, make([]byte, messageSize)
	for _, conn := range conns {
		if conn.SetDeadline(time.Now().Add(deadAfter)) != nil || ping(conn, message) != nil {
			lost++
		}
	}
	values := readings{lostConnections: float64(lost), failedConnections: float64(failed)}
	if lost == 0 {
		// A connection that was reset has stalled for ever.
		values[longestStall] = float64(slices.Max(stalls)) / float64(time.Millisecond)
	}
	return values, ctx.Err()
}

// longestRoundTrip keeps a connection busy until ctx ends, and closes it if it fails.
func longestRoundTrip(ctx context.Context, conn net.Conn) (longest time.Duration) {
	for message := make([]byte, messageSize); ; {
		began := time.Now()
		if conn.SetDeadline(began.Add(deadAfter)) != nil || ping(conn, message) != nil {
			conn.Close()
			return longest
		}
		if longest = max(longest, time.Since(began)); sleep(ctx, probeInterval) != nil {
			return longest
		}
	}
}
