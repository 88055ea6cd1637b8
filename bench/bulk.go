package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

var (
	throughput = measure{Name: "throughput", Unit: "Gbit/s", HigherIsBetter: true}
	cpuPerGB   = measure{Name: "proxy CPU", Unit: "s/GB"}
)

func bulkSection() section {
	return section{
		name: "bulk", about: "throughput and CPU for iperf3 streams", needs: []string{"iperf3"},
		trials: onBothPaths([]int{1, 16}, runBulk),
	}
}

func plainSection() section {
	return section{
		name: "plain", about: "the same to a pod outside the mesh", needs: []string{"iperf3"},
		suits:  func(s subject) bool { return s.forwarder == nil },
		trials: []trial{{"1", func(ctx context.Context, t *testbed) (readings, error) { return runBulk(ctx, t, outside, 1) }}},
	}
}

func runBulk(ctx context.Context, t *testbed, p path, streams int) (readings, error) {
	output, input, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer output.Close()
	server, err := t.sandbox.Start(ctx, p.server, sandbox.Command{
		Args: []string{"iperf3", "--server", "--one-off", "--forceflush", "--interval", "0", "--port", strconv.Itoa(iperfPort)}, Stdout: input,
	})
	input.Close()
	if err != nil {
		return nil, err
	}
	defer func() {
		_ = server.Signal(syscall.SIGKILL)
		_, _ = server.Wait()
	}()
	for lines := bufio.NewScanner(output); !strings.Contains(lines.Text(), "listening"); {
		if !lines.Scan() {
			return nil, errors.New("the iperf3 server did not start")
		}
	}

	var text []byte
	address := t.address(p, iperfPort)
	spent, err := t.underLoad(ctx, p, func() (err error) {
		text, err = harness.Output(ctx, t.sandbox, clientPod, "iperf3", "--json", "--interval", "0", "--client", address.Addr().String(),
			"--port", fmt.Sprint(address.Port()), "--parallel", strconv.Itoa(streams), "--time", strconv.Itoa(t.options.seconds()))
		return err
	})
	if err != nil {
		return nil, err
	}
	var result struct {
		Error string
		End   struct {
			Received struct{ Bytes, Seconds float64 } `json:"sum_received"`
		}
	}
	if err := json.Unmarshal(text, &result); err != nil {
		return nil, fmt.Errorf("reading iperf3's report: %w", err)
	}
	received := result.End.Received
	if result.Error != "" || received.Bytes == 0 {
		return nil, fmt.Errorf("iperf3 received %v bytes: %s", received.Bytes, result.Error)
	}
	return readings{throughput: 8 * received.Bytes / 1e9 / received.Seconds}.addCPU(cpuPerGB, spent, time.Second, received.Bytes/1e9), nil
}
