package nfqueue

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

var (
	from4, to4 = netip.MustParseAddrPort("10.0.0.1:40000"), netip.MustParseAddrPort("10.0.0.2:80")
	from6, to6 = netip.MustParseAddrPort("[fd00::1]:40000"), netip.MustParseAddrPort("[fd00::2]:80")
)

func segment(flags byte) []byte {
	return []byte{40000 >> 8, 40000 & 0xff, 0, 80, 0, 0, 0, 7, 0, 0, 0, 0, 0x50, flags, 0, 0, 0, 0, 0, 0}
}

func ipv4(fragment byte, options, tcp []byte) []byte {
	first := byte(0x45 + len(options)/4)
	return slices.Concat([]byte{first, 0, 0, 0, 0, 0, fragment, 0, 64, protocolTCP, 0, 0}, from4.Addr().AsSlice(), to4.Addr().AsSlice(), options, tcp)
}

func ipv6(next byte, rest ...[]byte) []byte {
	return slices.Concat([]byte{0x60, 0, 0, 0, 0, 0, next, 64}, from6.Addr().AsSlice(), to6.Addr().AsSlice(), slices.Concat(rest...))
}

// message is what the kernel sends for packet 9 of queue 15001, with the mark 3.
func message(packet []byte) []byte {
	m := attribute(attribute(begin(nil, messagePacket, 15001), packetHeader, 9, 0), packetMark, 3)
	m = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(m, uint16(unix.NLA_HDRLEN+len(packet))), payload)
	return append(m, packet...)
}

var packets = []struct {
	name     string
	packet   []byte
	from, to netip.AddrPort
}{
	{"IPv4", ipv4(0x40, nil, segment(flagSYN)), from4, to4},
	{"IPv4 with options, and ECN's flags", ipv4(0, make([]byte, 8), segment(flagSYN|0xc0)), from4, to4},
	{"IPv6", ipv6(protocolTCP, segment(flagSYN)), from6, to6},
	{"IPv6 with an extension", ipv6(hopByHop, []byte{protocolTCP, 0, 0, 0, 0, 0, 0, 0}, segment(flagSYN)), from6, to6},
	{name: "a SYN-ACK", packet: ipv4(0, nil, segment(flagSYN|flagACK))},
	{name: "a fragment", packet: ipv4(0x20, nil, segment(flagSYN))},
	{name: "a short header", packet: ipv4(0, nil, segment(flagSYN)[:tcpFlagAt])},
	{name: "an extension that runs past the end", packet: ipv6(hopByHop, []byte{protocolTCP, 200, 0, 0, 0, 0, 0, 0}, segment(flagSYN))},
	{name: "UDP", packet: ipv6(unix.IPPROTO_UDP, segment(flagSYN))},
}

func TestEveryPacketCanGetAVerdictAndOnlyASYNHasAddresses(t *testing.T) {
	for _, c := range packets {
		want := SYN{Packet: Packet{15001, 9}, Mark: 3, Source: c.from, Destination: c.to}
		if c.from.IsValid() {
			want.Sequence = 7
		}
		got, ok := decode(message(c.packet))
		expect.Equal(t, c.name, got, want)
		expect.Equal(t, c.name+" is a packet", ok, true)
	}
}

func FuzzDecode(f *testing.F) {
	for _, c := range packets {
		f.Add(message(c.packet))
	}
	f.Fuzz(func(t *testing.T, m []byte) {
		syn, _ := decode(m)
		if syn.Source.IsValid() != syn.Destination.IsValid() || syn.Source.Addr().Is4() != syn.Destination.Addr().Is4() {
			t.Errorf("the ends %s and %s do not go together", syn.Source, syn.Destination)
		}
	})
}
