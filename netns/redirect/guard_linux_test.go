package redirect

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns"
)

// segment builds a TCP header between two IPv4 endpoints.
func segment(from, to netip.AddrPort, flags byte) []byte {
	tcp := slices.Concat(port16(from.Port()), port16(to.Port()), []byte{0, 0, 0, 1, 0, 0, 0, 0, 5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0})
	if flags&tcpACK != 0 {
		tcp[11] = 1
	}
	var sum uint32
	for word := range slices.Chunk(slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice(), []byte{0, unix.IPPROTO_TCP, 0, 20}, tcp), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(tcp[16:], ^uint16(sum))
	return tcp
}

// sendIPv4 sends a payload under an IP header with the given fragment field.
func (l *lab) sendIPv4(ns *netns.NS, from, to netip.Addr, fragment uint16, payload []byte) {
	fd, err := ns.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_RAW)
	expect.NoError(l, err)
	defer unix.Close(fd)
	packet := slices.Concat([]byte{0x45, 0, 0, 0, 0, 7}, port16(fragment), []byte{64, unix.IPPROTO_TCP, 0, 0}, from.AsSlice(), to.AsSlice(), payload)
	expect.NoError(l, unix.Sendto(fd, packet, 0, &unix.SockaddrInet4{Addr: to.As4()}))
}

func TestSYNAfterAStrayACKDoesNotPassUncaptured(t *testing.T) {
	eachBackend(t, func(l *lab) {
		// A reset in answer to the ACK would end its conntrack entry.
		for _, ns := range []*netns.NS{l.node, l.pod} {
			run(l, ns, "table ip quiet { chain out { type filter hook output priority -400; tcp flags rst drop; }; }", "nft", "-f", "-")
		}
		l.startProxy()
		l.apply(fullConfig())
		for captured, c := range map[string]call{
			"inbound to " + at(v4.pod, 80):  {ns: l.node, from: at(v4.node, 20000), to: at(v4.pod, 80)},
			"outbound to " + at(v4.far, 80): {ns: l.pod, from: at(v4.pod, 20000), to: at(v4.far, 80)},
		} {
			l.isCaptured(v4)
			from, to := netip.MustParseAddrPort(c.from), netip.MustParseAddrPort(c.to)
			l.sendIPv4(c.ns, from.Addr(), to.Addr(), 0, segment(from, to, tcpACK))
			if s, err := c.open(silence); err == nil {
				_ = s.Close()
				if s.greeting != captured {
					l.Errorf("to %s reached %q", c.to, s.greeting)
				}
			}
		}
	})
}

func TestFragmentedSYNDoesNotReachTheApplication(t *testing.T) {
	eachBackend(t, func(l *lab) {
		const moreFragments = 0x2000
		l.apply(fullConfig())
		replies, err := l.node.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_NONBLOCK, unix.IPPROTO_TCP)
		expect.NoError(l, err)
		defer unix.Close(replies)
		l.reaches(l.inbound(v4.probe, v4.pod, 80), "app from "+v4.probe)

		// No proxy listens, so only the application could accept. The last SYN is exempt, and shows that it would.
		to := netip.MustParseAddrPort(at(v4.pod, 80))
		for _, c := range []struct {
			from  string
			split int
		}{{at(v4.node, 1001), 8}, {at(v4.node, 1002), 16}, {at(v4.probe, 1003), 16}} {
			from := netip.MustParseAddrPort(c.from)
			syn := segment(from, to, tcpSYN)
			l.sendIPv4(l.node, from.Addr(), to.Addr(), moreFragments, syn[:c.split])
			l.sendIPv4(l.node, from.Addr(), to.Addr(), uint16(c.split/8), syn[c.split:])
			if from.Port() == 1003 {
				l.sendIPv4(l.node, from.Addr(), to.Addr(), 0, syn)
			}
		}
		buf := make([]byte, 1500)
		expect.Eventually(l, "an answer to the exempt SYN", func() bool {
			if n, _ := unix.Read(replies, buf); n < 40 || buf[33] != tcpSYN|tcpACK {
				return false
			}
			port := binary.BigEndian.Uint16(buf[22:])
			if port < 1003 {
				l.Fatalf("the application accepted the SYN from port %d", port)
			}
			return port == 1003
		})
	})
}
