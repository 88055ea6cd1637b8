package scenario

import (
	"bytes"
	"io"
	"net"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
)

func deadline() time.Time { return time.Now().Add(harness.Patience) }

// onEveryPath gives check both ends of a connection through a tunnel, out of the
// mesh and into it, once with each end in the first role.
func onEveryPath(check func(r *run, a, b *net.TCPConn)) func(*run) {
	return func(r *run) {
		listeners := map[string]*net.TCPListener{"api": r.mesh.Listen(r.pod("api"), 9000), "plain": r.mesh.Listen(r.pod("plain"), 9000)}
		for _, path := range [][2]string{{"client", "api"}, {"client", "plain"}, {"plain", "api"}} {
			for _, serverFirst := range []bool{true, false} {
				r.Logf("%s to %s, the server first: %t", path[0], path[1], serverFirst)
				a, listener := r.mesh.Dial(r.pod(path[0]), r.expand("${"+path[1]+"}:9000")), listeners[path[1]]
				r.must(listener.SetDeadline(deadline()))
				b, err := listener.AcceptTCP()
				r.must(err)
				r.Cleanup(func() { b.Close() })
				r.must(a.SetDeadline(deadline()))
				r.must(b.SetDeadline(deadline()))
				if serverFirst {
					a, b = b, a
				}
				check(r, a, b)
			}
		}
	}
}

// sendThen sends size bytes from a to b, has a call end, and returns how reading ended.
func (r *run) sendThen(a, b *net.TCPConn, size int64, end func() error) string {
	r.Helper()
	want := make([]byte, size)
	_, _ = harness.Stream(1).Read(want)
	sent := make(chan error, 1)
	go func() {
		_, err := a.Write(want)
		if err == nil {
			err = end()
		}
		sent <- err
	}()
	got, err := io.ReadAll(b)
	r.must(<-sent)
	if err == nil && !bytes.Equal(got, want) {
		return "a clean end after wrong or missing bytes"
	}
	return describe(err)
}

func transport() []scenario {
	pods := []pod{client(), server("api", ""), outsider("plain", "")}
	return []scenario{{
		name: "a close delivers everything and then a clean end", namespace: "close", pods: pods,
		check: onEveryPath(func(r *run, a, b *net.TCPConn) {
			if got := r.sendThen(a, b, 6<<20, a.Close); got != cleanEnd {
				r.Errorf("got %s", got)
			}
		}),
	}, {
		name: "a half-closed connection still works the other way", namespace: "half-close", pods: pods,
		check: onEveryPath(func(r *run, a, b *net.TCPConn) {
			if first, second := r.sendThen(a, b, 1000, a.CloseWrite), r.sendThen(b, a, 1<<20, b.CloseWrite); first != cleanEnd || second != cleanEnd {
				r.Errorf("got %s, and the other way %s", first, second)
			}
		}),
	}, {
		name: "an abort is seen as a reset and never as a clean end", namespace: "abort", pods: pods,
		check: onEveryPath(func(r *run, a, b *net.TCPConn) {
			_, err := a.Write(make([]byte, 2000))
			r.must(err)
			_, err = io.ReadFull(b, make([]byte, 1000))
			r.must(err)
			r.must(a.SetLinger(0))
			r.must(a.Close())
			if _, err = io.ReadAll(b); describe(err) != reset && (err != nil || !r.has(ztunnel)) {
				r.Errorf("got %s", describe(err))
			}
		}),
	}, {
		name: "a dead peer fails the connect, as it does from an excluded port", namespace: "dead",
		pods: append([]pod{{name: "gossip", node: TunedNode, annotations: "ambient.istio.io/exclude-outbound-ports: '7946'"}}, pods...),
		manifests: workloadEntry("gone, labels: {networking.istio.io/tunnel: http}", "address: ${ext}.0.1") +
			workloadEntry("no-proxy, labels: {networking.istio.io/tunnel: http}", "address: "+clientNodeIP),
		calls: []call{
			{from: "client", to: "${api}:7946", want: refused},
			{from: "client", to: "${plain}:7946", want: refused},
			{from: "plain", to: "${api}:7946", want: refused},
			{from: "client", to: clientNodeIP + ":7946", want: refused},
			{from: "gossip", to: "${plain}:7946", want: refused},
		},
		check: func(r *run) {
			// Each is asked once, since the kernel rations its "no route" messages.
			for _, unreachable := range []string{"${ext}.0.1:7946", "${ext}.0.2:7946"} {
				if got := r.ask("client", unreachable); got != unreachableNetwork && (got != refused || !r.has(ZtunnelClient|IstioCNI)) {
					r.Errorf("%s: got %s", unreachable, got)
				}
			}
		},
	}, {
		name: "the application sees its client's address", namespace: "source", pods: pods,
		prepare: func(r *run) { r.tellAddresses("api", 9000); r.tellAddresses("plain", 9000) },
		calls: []call{
			{from: "client", to: "${api}:9000", want: "${client} to ${api}"},
			{from: "client", to: "${plain}:9000", want: "${client} to ${plain}"},
			{from: "plain", to: "${api}:9000", want: "${plain} to ${api}"},
			{from: "api", to: "${api}:9000", want: "${api} to ${api}"},
		},
	}}
}
