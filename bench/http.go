package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

var (
	requestRate   = measure{Name: "requests", Unit: "1/s", HigherIsBetter: true}
	cpuPerRequest = measure{Name: "proxy CPU", Unit: "µs/req"}
)

func httpSection() section {
	return section{name: "http", about: "HTTP/1.1 load from wrk", needs: []string{"wrk"}, trials: onBothPaths([]int{64}, runHTTP)}
}

func runHTTP(ctx context.Context, t *testbed, p path, connections int) (readings, error) {
	var text []byte
	spent, err := t.underLoad(ctx, p, func() (err error) {
		text, err = harness.Output(ctx, t.sandbox, clientPod, "wrk", "--latency", "--threads", "1", "--connections", strconv.Itoa(connections),
			"--timeout", "60", "--duration", strconv.Itoa(t.options.seconds()), fmt.Sprintf("http://%s/", t.address(p, httpPort)))
		return err
	})
	if err != nil {
		return nil, err
	}
	values, requests, err := parseWrk(string(text))
	if err != nil {
		return nil, fmt.Errorf("%w in wrk's report:\n%s", err, text)
	}
	return values.addCPU(cpuPerRequest, spent, time.Microsecond, requests), nil
}

func parseWrk(report string) (values readings, requests float64, err error) {
	values = readings{}
	for line := range strings.Lines(report) {
		switch fields := strings.Fields(line); {
		case len(fields) < 2:
		case fields[0] == "Socket" || fields[0] == "Non-2xx":
			err = errors.New("failed requests")
		case fields[0] == "Requests/sec:":
			values[requestRate], err = strconv.ParseFloat(fields[1], 64)
		case fields[1] == "requests":
			requests, err = strconv.ParseFloat(fields[0], 64)
		case fields[0] == "50%" || fields[0] == "99%":
			var latency time.Duration
			latency, err = time.ParseDuration(fields[1])
			values[map[string]measure{"50%": latencyP50, "99%": latencyP99}[fields[0]]] = float64(latency) / float64(time.Microsecond)
		}
		if err != nil {
			return nil, 0, err
		}
	}
	if len(values) < 3 || requests == 0 {
		return nil, 0, errors.New("no requests")
	}
	return values, requests, nil
}
