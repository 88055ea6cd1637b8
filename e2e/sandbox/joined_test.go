package sandbox_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestPodsOfOneProxyAreJoinedUnlessTheirBandwidthIsLimited(t *testing.T) {
	const size = 32 << 10
	shaped := strings.Replace(harness.Pod("shop/shaped", "node-1"), "labels:", "annotations: {kubernetes.io/ingress-bandwidth: 1M}, labels:", 1)
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Backend: backend, Manifests: webAndDB + strictShop + harness.Pod("shop/cache", "node-1") + shaped})
		for server, joined := range map[string]bool{"shop/cache": true, "shop/shaped": false, "shop/db": false} {
			m.Echo(server, echoPort)
			tap := m.Tap("shop/web")
			conn := m.Dial("shop/web", m.Addr(server, echoPort))
			expect.NoError(t, harness.Exchange(conn, 1, size))
			onWire := 0
			for _, segment := range expect.Must(tap.Segments()) {
				onWire += len(segment.Payload)
			}
			if onWire == 0 || (onWire < size) != joined {
				t.Errorf("%d bytes to and from %s crossed the client's interface", onWire, server)
			}
			said := m.Ctl("explain", "shop/web", m.Addr(server, echoPort))
			expect.Equal(t, "explain says that "+server+" is joined", strings.Contains(said, "from socket to socket"), joined)
		}
	})
}

func TestAJoinedConnectionIsCountedJudgedAndHandedOverAsAnyOther(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("shop/db", "node-1"),
		Files:     map[string]string{"cache.yaml": harness.Pod("shop/cache", "node-1")},
	})
	m.Echo("shop/db", echoPort)
	m.Echo("shop/cache", echoPort)
	db, cache := m.Dial("shop/web", m.Addr("shop/db", echoPort)), m.Dial("shop/web", m.Addr("shop/cache", echoPort))
	for seed := range uint64(2) {
		expect.NoError(t, harness.Exchange(db, seed, 1<<20))
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
	}
	f := awaitFlows(m, "-n shop --to db", fmt.Sprintf("shop/web>shop/db:%d mTLS allow 1/1", echoPort))[0]
	expect.Equal(t, "the bytes that the server's half reports", [2]uint64{f.BytesUp, f.BytesDown}, [2]uint64{2 << 20, 2 << 20})
	for _, reporter := range []string{"source", "destination"} {
		expect.Equal(t, "the bytes of the "+reporter, m.Metric("node-1", "istio_tcp_sent_bytes_total", "reporter="+reporter, "connection_security_policy=mutual_tls"), 2<<20)
	}

	// More connections than a tunnel's burst of frames that carry nothing.
	for range 1500 {
		expect.NoError(t, m.Ping("shop/web", m.Addr("shop/db", echoPort)))
	}

	m.Apply("deny.yaml", policyDocument("AuthorizationPolicy", "shop/db", "{selector: {matchLabels: {app: db}}}"))
	expect.NoError(t, db.SetReadDeadline(time.Now().Add(harness.Patience)))
	_, err := db.Read(make([]byte, 1))
	expect.Equal(t, "a connection that the server's policy now denies", harness.Outcome(err), "ECONNRESET")
	expect.NoError(t, harness.Exchange(cache, 1, 64))
	m.Remove("cache.yaml")
	m.Eventually("the connection to end with the server's pod", func() error {
		if harness.Exchange(cache, 2, 64) == nil {
			return fmt.Errorf("%s answers", cache.RemoteAddr())
		}
		return nil
	})
	m.Eventually("both halves of every connection to be closed", func() error {
		if open := m.Metric("node-1", "istio_tcp_connections_opened_total") - m.Metric("node-1", "istio_tcp_connections_closed_total"); open != 0 {
			return fmt.Errorf("%v are open", open)
		}
		return nil
	})
}

func TestAJoinedConnectionIsHandedOverAfterItsServerHasLeftTheMesh(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + harness.Pod("data/db", "node-1"),
		Files:     map[string]string{"data.yaml": harness.Namespace("data", true)},
	})
	m.Echo("data/db", echoPort)
	conn := m.Dial("shop/web", m.Addr("data/db", echoPort))
	expect.NoError(t, harness.Exchange(conn, 1, 64))
	m.Apply("data.yaml", harness.Namespace("data", false))
	m.WaitEnrolled("data/db", false)
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
	expect.NoError(t, harness.Exchange(conn, 2, 64))
}
