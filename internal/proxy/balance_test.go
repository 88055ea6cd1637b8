package proxy

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestTheHeaviestTunnelThatFitsIsMoved(t *testing.T) {
	for _, c := range []struct {
		shares map[string]float64
		room   float64
		want   string
	}{
		{map[string]float64{"alone": 1}, maxLoadAfterMove, ""},
		{map[string]float64{"a": 0.3, "b": 0.6, "c": 0.1}, maxLoadAfterMove, "b"},
		{map[string]float64{"a": 0.3, "b": 0.6, "c": 0.1}, 0.5, "a"},
		{map[string]float64{"a": 0.3, "b": 0.6, "c": 0.1}, 0.2, ""},
		{map[string]float64{"a": 0.4, "pinned": 0.6}, maxLoadAfterMove, "a"},
	} {
		got, found := heaviestThatFits(maps.All(c.shares), c.room, func(name string) bool { return name != "pinned" })
		if got != c.want || found != (c.want != "") {
			t.Errorf("of %v with room for %v: %q, want %q", c.shares, c.room, got, c.want)
		}
	}
}

func TestRelaysMoveOnlyIfTogetherTheyAreWorthIt(t *testing.T) {
	for _, c := range []struct {
		shares []float64
		room   float64
		want   string
	}{
		{[]float64{1}, 0.6, "[]"},
		{[]float64{0.5, 0.5}, 0.6, "[0]"},
		{[]float64{0.7, 0.1, 0.1, 0.095, 0.005}, 0.6, "[1 2 3]"},
		{[]float64{0.9, 0.1}, 0.6, "[]"},
	} {
		got := someThatFit(slices.All(c.shares), c.room, func(int) bool { return true })
		expect.Equal(t, fmt.Sprint("of ", c.shares), fmt.Sprint(got), c.want)
	}
}

const (
	shuffleMarker = "PROXY_TEST_SHUFFLE"
	moves         = "ambientd_proxy_tunnel_moves_total"
)

// shuffle passes every tunnel and relay on to the next worker.
func (p *Proxy) shuffle() {
	for _, pod := range p.allPods() {
		pod.eachShard(func(sh *shard) {
			next := pod.shards[(sh.index+1)%len(pod.shards)].Worker
			for _, l := range slices.Collect(maps.Keys(sh.links)) {
				if l.movable() {
					l.moveTo(next)
				}
			}
			for c := range sh.conns() {
				if r, ok := c.carrier.(*tunnel.Relay); ok && !c.over && relayed(r) == c && c.movable() {
					c.moveTo(next)
				}
			}
		})
	}
}

func TestTunnelsAndRelaysThatMoveBetweenWorkersLoseNothing(t *testing.T) {
	n := newNode(t)
	settings := []string{shuffleMarker + "=1", "CONNECTION_TERMINATION_DEADLINE=5m"}
	old := n.start(settings...).waitReady()
	d := n.dialer(n.peer)
	var conns []net.Conn
	var load []*busy
	for _, dial := range slices.Repeat([]func() (net.Conn, error){func() (net.Conn, error) { return n.tunnelled(d) }, n.relayed}, 4) {
		conn, err := dial()
		expect.NoError(t, err)
		conns, load = append(conns, conn), append(load, keepBusy(conn))
	}
	churn := func(p *process) {
		expect.Soon(t, "many moves", func() error {
			conn, err := n.tunnelled(d)
			expect.NoError(t, err)
			conn.Close()
			if p.metric(moves) < 100 {
				return errors.New("too few")
			}
			return nil
		})
		for _, b := range load {
			expect.NoError(t, b.outcome(t, true))
		}
	}
	churn(old)

	successor := n.start(settings...).waitReady()
	expect.NoError(t, old.cmd.Process.Signal(syscall.SIGTERM))
	<-old.exited
	churn(successor)

	expect.NoError(t, successor.cmd.Process.Signal(syscall.SIGTERM))
	for i, b := range load {
		expect.NoError(t, b.outcome(t, true))
		conns[i].Close()
	}
	<-successor.exited
}

func TestTheTwoEndsOfALocalTunnelComeTogether(t *testing.T) {
	n := newNode(t)
	p := n.start("POOL_MAX_STREAMS_PER_CONNECTION=1").waitReady()
	// Accepted tunnels go to the workers in turn, so one of these starts away from its client.
	var conns [2]net.Conn
	for i := range conns {
		var err error
		conns[i], err = n.outbound(echoAddress)
		expect.NoError(t, err)
	}
	expect.Soon(t, "a move", func() error {
		expect.NoError(t, errors.Join(echo(conns[0], "one"), echo(conns[1], "two")))
		if p.metric(moves) == 0 {
			return errors.New("there is none")
		}
		return nil
	})
	expect.NoError(t, errors.Join(echo(conns[0], "three"), echo(conns[1], "four")))
}
