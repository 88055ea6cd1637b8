package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

var (
	connectionRate   = measure{Name: "new connections", Unit: "1/s", HigherIsBetter: true}
	cpuPerConnection = measure{Name: "proxy CPU", Unit: "µs/conn"}
)

func connectSection() section {
	return section{name: "connect", about: "new connections per second", trials: onBothPaths([]int{16}, runConnect)}
}

// runConnect dials from a process inside the pod, since asking the supervisor
// for each socket would cost more than the connection.
func runConnect(ctx context.Context, t *testbed, p path, dialers int) (readings, error) {
	command := roleCommand("connect", t.address(p, oncePort).String(), strconv.Itoa(dialers), t.options.duration.String())
	var text []byte
	spent, err := t.underLoad(ctx, p, func() (err error) {
		text, err = harness.Output(ctx, t.sandbox, clientPod, slices.Concat([]string{"env"}, command.Env, command.Args)...)
		return err
	})
	if err != nil {
		return nil, err
	}
	var connections, seconds float64
	if _, err := fmt.Sscan(string(text), &connections, &seconds); err != nil {
		return nil, fmt.Errorf("reading %q: %w", text, err)
	}
	return readings{connectionRate: connections / seconds}.addCPU(cpuPerConnection, spent, time.Microsecond, connections), nil
}

// connectRepeatedly takes ADDRESS DIALERS DURATION, and prints how many
// connections it completed in how many seconds.
func connectRepeatedly(args []string) error {
	dialers, err := strconv.Atoi(args[1])
	if err != nil {
		return err
	}
	duration, err := time.ParseDuration(args[2])
	if err != nil {
		return err
	}
	var completed atomic.Int64
	var group errgroup.Group
	began := time.Now()
	for range dialers {
		group.Go(func() error {
			for message := make([]byte, messageSize); ; {
				if err := connectOnce(args[0], message); err != nil {
					return err
				}
				if completed.Add(1); time.Since(began) > duration {
					return nil
				}
			}
		})
	}
	if err := group.Wait(); err != nil {
		return fmt.Errorf("after %d connections: %w", completed.Load(), err)
	}
	fmt.Println(completed.Load(), time.Since(began).Seconds())
	return nil
}

func connectOnce(address string, message []byte) error {
	conn, err := (&net.Dialer{KeepAlive: -1}).Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := ping(conn, message); err != nil {
		return err
	}
	if _, err := conn.Read(message); !errors.Is(err, io.EOF) {
		return fmt.Errorf("the connection did not end cleanly: %w", err)
	}
	return nil
}
