package proxy

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func (p *process) get(url string) (string, error) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return nstest.Dial(ctx, p.ns, network, address)
		},
	}}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

func (p *process) ready() error {
	_, err := p.get("http://127.0.0.1:15021/healthz/ready")
	return err
}

func (p *process) waitReady() *process {
	p.t.Helper()
	expect.Soon(p.t, "readiness", p.ready)
	return p
}

func (p *process) waitLog(text string) {
	p.t.Helper()
	expect.Soon(p.t, "a log line", func() error {
		if !strings.Contains(p.logged(), text) {
			return fmt.Errorf("none has %q", text)
		}
		return nil
	})
}

// metric returns the value of a series, given with its labels.
func (p *process) metric(series string) float64 {
	p.t.Helper()
	body, err := p.get("http://127.0.0.1:15020/metrics")
	expect.NoError(p.t, err)
	for line := range strings.Lines(body) {
		if text, ok := strings.CutPrefix(line, series+" "); ok {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			expect.NoError(p.t, err)
			return value
		}
	}
	p.t.Fatalf("there is no series %s", series)
	return 0
}

func (p *process) reached(limit string) float64 {
	p.t.Helper()
	return p.metric(`ambientd_proxy_limit_reached_total{limit="` + limit + `"}`)
}

func (p *process) waitMetric(series string, want float64) {
	p.t.Helper()
	expect.Soon(p.t, series, func() error {
		if got := p.metric(series); got != want {
			return fmt.Errorf("it is %v, want %v", got, want)
		}
		return nil
	})
}

func (p *process) descriptors() int {
	p.t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))
	expect.NoError(p.t, err)
	return len(entries)
}
