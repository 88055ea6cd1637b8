package redirect

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns"
)

// answerUDP replies to each datagram with its two-byte id and a name.
func (l *lab) answerUDP(ns *netns.NS, addr string, c control, name func(client netip.AddrPort) string) {
	conn := l.listenUDP(ns, addr, c)
	done := make(chan struct{})
	l.Cleanup(func() {
		_ = conn.Close()
		<-done
	})
	go func() {
		defer close(done)
		for buf := make([]byte, 512); ; {
			_, client, err := conn.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort(append(buf[:2:2], name(client)...), client)
		}
	}()
}

func (l *lab) listenUDP(ns *netns.NS, addr string, c control) *net.UDPConn {
	var conn net.PacketConn
	// A child that another test has just forked can hold a closed socket for a moment.
	expect.Eventually(l, addr+" is free", func() bool {
		err := ns.Do(func() (err error) {
			conn, err = (&net.ListenConfig{Control: c}).ListenPacket(l.Context(), "udp", addr)
			return err
		})
		if !errors.Is(err, unix.EADDRINUSE) {
			expect.NoError(l, err)
		}
		return err == nil
	})
	l.Cleanup(func() { _ = conn.Close() })
	return conn.(*net.UDPConn)
}

func is(name string) func(netip.AddrPort) string { return func(netip.AddrPort) string { return name } }

const queryID = 0x1234

// asks sends one datagram, whose reply must come from the address that was asked.
func (l *lab) asks(conn *net.UDPConn, to, want string) {
	l.Helper()
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, err := conn.WriteToUDPAddrPort([]byte{queryID >> 8, queryID & 0xff, 0}, netip.MustParseAddrPort(to))
	expect.NoError(l, err)
	buf := make([]byte, 512)
	n, from, err := conn.ReadFromUDPAddrPort(buf)
	expect.NoError(l, err)
	if got := string(buf[2:n]); got != want || from.String() != to {
		l.Errorf("asking %s: %q from %s, want %q", to, got, from, want)
	}
}

func TestDNSGoesToTheProxy(t *testing.T) {
	eachBackend(t, func(l *lab) {
		l.startProxy()
		l.apply(fullConfig())
		for _, a := range families {
			l.answerUDP(l.node, at(a.far, 53), nil, is("node"))
			l.answerUDP(l.node, at(a.far, 54), nil, is("node"))
			l.answerUDP(l.pod, at(a.pod, 53), nil, is("app"))
			l.answerUDP(l.pod, at(a.localhost, DNSPort), asDNSProxy, is("dns"))

			app := l.listenUDP(l.pod, at(a.pod, 20000), nil)
			l.asks(app, at(a.far, 53), "dns")
			l.asks(app, at(a.node, 53), "dns")
			l.asks(app, at(a.far, 54), "node")
			l.asks(app, at(a.pod, 53), "app")
			_ = app.Close()
			// The proxy's own query may get the port that the application has just used.
			l.asks(l.listenUDP(l.pod, at(a.pod, 20000), asDNSProxy), at(a.far, 53), "node")

			l.echoes(l.reaches(l.outbound(a.far, 53), "dns"), 100_000)
			l.reaches(l.outbound(a.pod, 53), "dns")
			l.reaches(l.outbound(a.localhost, 53), "app from "+a.localhost)
			l.reaches(call{ns: l.pod, to: at(a.far, 53), control: asProxy}, "node")
		}
		l.reaches(l.outbound("127.0.0.53", 53), "dns")

		l.apply(Config{IPv6: true})
		for _, a := range families {
			l.asks(l.listenUDP(l.pod, at(a.pod, 20001), nil), at(a.far, 53), "node")
		}
	})
}
