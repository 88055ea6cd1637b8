package main

import (
	"context"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

var (
	latencyP50      = measure{Name: "p50", Unit: "µs", Added: true}
	latencyP99      = measure{Name: "p99", Unit: "µs", Added: true}
	cpuPerRoundTrip = measure{Name: "proxy CPU", Unit: "µs/trip"}
)

func roundTripSection() section {
	return section{name: "roundtrip", about: "latency of small messages", trials: onBothPaths([]int{1, 64}, runRoundTrips)}
}

func runRoundTrips(ctx context.Context, t *testbed, p path, connections int) (readings, error) {
	conns, err := t.openConnections(ctx, p, connections)
	if err != nil {
		return nil, err
	}
	times := make([][]float64, connections)
	spent, err := t.underLoad(ctx, p, func() error {
		var group errgroup.Group
		end := time.Now().Add(t.options.duration)
		for i, conn := range conns {
			group.Go(func() (err error) { times[i], err = timeRoundTrips(conn, end); return err })
		}
		return group.Wait()
	})
	if err != nil {
		return nil, err
	}
	all := slices.Concat(times...)
	return percentiles(all).addCPU(cpuPerRoundTrip, spent, time.Microsecond, float64(len(all))), nil
}

func percentiles(times []float64) readings {
	slices.Sort(times)
	return readings{latencyP50: quantile(times, 0.5), latencyP99: quantile(times, 0.99)}
}

// timeRoundTrips returns at least one time, in microseconds.
func timeRoundTrips(conn net.Conn, end time.Time) (times []float64, err error) {
	message := make([]byte, messageSize)
	for began := time.Now(); len(times) == 0 || began.Before(end); {
		if err := ping(conn, message); err != nil {
			return nil, err
		}
		now := time.Now()
		times = append(times, float64(now.Sub(began))/float64(time.Microsecond))
		began = now
	}
	return times, nil
}

// openConnections opens connections that have each made one round trip, and that
// close when ctx ends.
func (t *testbed) openConnections(ctx context.Context, p path, n int) ([]net.Conn, error) {
	const dialers = 8
	conns := make([]net.Conn, n)
	var group errgroup.Group
	for first := range dialers {
		group.Go(func() (err error) {
			for i := first; i < n && err == nil; i += dialers {
				conns[i], err = t.dialEcho(ctx, p)
			}
			return err
		})
	}
	return conns, group.Wait()
}
