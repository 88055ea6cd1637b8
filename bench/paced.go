package main

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// pacedConnections each make a round trip every pacedInterval.
const pacedConnections, pacedInterval = 8, 4 * time.Millisecond

func pacedSection() section {
	return section{name: "paced", about: "latency under one load for all subjects", trials: onBothPaths([]int{pacedConnections}, runPaced)}
}

func mixedSection() section {
	return section{
		name: "mixed", about: "the same beside a bulk transfer between the same pods", needs: []string{"iperf3"},
		trials: onBothPaths([]int{pacedConnections}, runMixed),
	}
}

func runPaced(ctx context.Context, t *testbed, p path, connections int) (readings, error) {
	conns, err := t.openConnections(ctx, p, connections)
	if err != nil {
		return nil, err
	}
	var times []float64
	spent, err := t.underLoad(ctx, p, func() (err error) { times, err = timePaced(conns, t.options.duration); return err })
	if err != nil {
		return nil, err
	}
	return percentiles(times).addCPU(cpuPerRoundTrip, spent, time.Microsecond, float64(len(times))), nil
}

// runMixed times the middle half of the transfer, which leaves iperf3 time to begin.
func runMixed(ctx context.Context, t *testbed, p path, connections int) (readings, error) {
	conns, err := t.openConnections(ctx, p, connections)
	if err != nil {
		return nil, err
	}
	var group errgroup.Group
	var bulk readings
	group.Go(func() (err error) { bulk, err = runBulk(ctx, t, p, 1); return err })
	quarter := time.Duration(t.options.seconds()) * time.Second / 4
	time.Sleep(quarter)
	times, err := timePaced(conns, 2*quarter)
	if err := errors.Join(err, group.Wait()); err != nil {
		return nil, err
	}
	result := percentiles(times)
	result[throughput] = bulk[throughput]
	return result, nil
}

// timePaced returns microseconds. A message that a slow answer has held up counts from when it was due.
func timePaced(conns []net.Conn, duration time.Duration) ([]float64, error) {
	var group errgroup.Group
	start, times := time.Now(), make([][]float64, len(conns))
	for i, conn := range conns {
		group.Go(func() error {
			message, first := make([]byte, messageSize), start.Add(pacedInterval*time.Duration(i)/time.Duration(len(conns)))
			for n := range max(duration/pacedInterval, 1) {
				began := first.Add(n * pacedInterval)
				if early := time.Until(began); early > 0 {
					time.Sleep(early)
					began = time.Now()
				}
				if err := ping(conn, message); err != nil {
					return err
				}
				times[i] = append(times[i], float64(time.Since(began))/float64(time.Microsecond))
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.Concat(times...), err
}
