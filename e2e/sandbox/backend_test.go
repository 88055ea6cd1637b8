package sandbox_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/netns/redirect"
)

func checkEBPFCapture(t *testing.T, proxy sandbox.Program) {
	r, err := redirect.New(redirect.EBPF)
	if errors.Is(err, redirect.ErrNotSupported) {
		t.Skipf("needs real root and Linux 6.6: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	_ = r.Close()

	const serviceIP = "10.96.0.7"
	m := harness.Up(t, harness.Options{
		Manifests: harness.Namespace("shop", true) + shopPods() + harness.Service("shop/db", serviceIP, 80, echoPort),
		Backend:   string(redirect.EBPF), Proxy: proxy,
	})
	web, db, billing := m.Echo("shop/web", echoPort), m.Echo("shop/db", echoPort), m.Echo("legacy/billing", echoPort)
	checkPaths := func() {
		for _, version := range []int{4, 6} {
			checkCrossing(t, m, "shop/web", "shop/db", db, version, inTunnel)
			checkCrossing(t, m, "shop/web", "legacy/billing", billing, version, inClear)
			checkCrossing(t, m, "legacy/billing", "shop/web", web, version, inClear)
			// That pod runs no name server, so only the proxy can answer.
			server := netip.AddrPortFrom(m.IP("legacy/billing", version), 53).String()
			for _, network := range []string{"udp", "tcp"} {
				m.Eventually("an answer over "+network+" from "+server, func() error {
					return resolves(t, m, network, server, "db.shop.svc.cluster.local.", serviceIP)
				})
			}
		}
		m.Eventually("the Service's address", func() error { return m.Ping("shop/web", serviceIP+":80") })
	}
	checkPaths()

	open := m.Dial("shop/web", m.Addr("shop/db", echoPort))
	m.Restart(sandbox.Agent, sandbox.RestartOptions{Kill: true})
	if err := harness.Exchange(open, 1, 20e6); err != nil {
		t.Errorf("across the agent's restart: %v", err)
	}
	checkPaths()

	// The proxy's end of a captured connection is bound to the port that was dialled.
	m.Echo("shop/db", echoPort+1)
	m.Dial("shop/web", m.Addr("shop/db", echoPort+1))
	m.Listen("shop/web", echoPort+1)
	m.Restart(sandbox.Proxy, sandbox.RestartOptions{Kill: true})
	port := uint16(echoPort + 1)
	m.Eventually("a dialled port is free under a new proxy", func() error {
		port++
		m.Echo("shop/db", port)
		if err := m.Ping("shop/web", m.Addr("shop/db", port)); err != nil {
			return err
		}
		m.Dial("shop/web", m.Addr("shop/db", port))
		listener, err := m.Sandbox.Listen(t.Context(), "shop/web", "tcp", fmt.Sprint(":", port))
		if err == nil {
			err = listener.Close()
		}
		return err
	})

	const counter = "/proc/sys/net/netfilter/nf_conntrack_count"
	if _, err := os.Stat(counter); err == nil {
		for _, pod := range []string{"shop/web", "shop/db"} {
			if count := strings.TrimSpace(m.Ctl("sandbox", "exec", pod, "--", "cat", counter)); count != "0" {
				t.Errorf("%s has %s conntrack entries", pod, count)
			}
		}
	}
}

func resolves(t *testing.T, m *harness.Mesh, network, server, name, want string) error {
	conn, err := m.Sandbox.Dial(t.Context(), "shop/web", network, server)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := dns.Client{Timeout: 5 * time.Second}
	reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion(name, dns.TypeA), &dns.Conn{Conn: conn})
	if err == nil && !strings.Contains(fmt.Sprint(reply.Answer), want) {
		return fmt.Errorf("the answer is %v", reply)
	}
	return err
}

func TestEBPFCapturesForOurProxy(t *testing.T) {
	t.Parallel()
	checkEBPFCapture(t, sandbox.Program{})
}

func TestEBPFCapturesForZtunnel(t *testing.T) {
	t.Parallel()
	checkEBPFCapture(t, harness.Ztunnel(t))
}
