// Package nfqueue reads TCP SYNs from netfilter queues, and says what becomes of each.
//
// It works on a bare descriptor, which an event loop can watch and a handover can pass on. Queued packets belong to
// the socket, so whoever holds it can decide about them, and its last close drops them.
package nfqueue

import (
	"encoding/binary"
	"net/netip"
)

// Packet names a queued packet.
type Packet struct {
	Queue uint16
	ID    uint32
}

// SYN is a queued packet that opens a connection. Source is not valid if the packet is anything else.
type SYN struct {
	Packet
	Source, Destination netip.AddrPort
	// Sequence is the same in a retransmission, and differs for a new connection with the same ports.
	Sequence uint32
	Mark     uint32
	Class    uint8
	// Device is the interface by which a SYN of this namespace would leave, and 0 for one that has arrived.
	Device int
}

// Local reports whether a socket in the namespace sent the SYN.
func (s *SYN) Local() bool { return s.Device != 0 }

const (
	protocolTCP                                   = 6
	hopByHop, routingHeader, destinationOptions   = 0, 43, 60
	flagFIN, flagSYN, flagRST, flagACK, tcpFlagAt = 0x01, 0x02, 0x04, 0x10, 13
)

func (s *SYN) parse(packet []byte) {
	from, to, tcp := parseIP(packet)
	if len(tcp) <= tcpFlagAt || tcp[tcpFlagAt]&(flagFIN|flagSYN|flagRST|flagACK) != flagSYN || from.Is4In6() || to.Is4In6() {
		return
	}
	s.Source = netip.AddrPortFrom(from, binary.BigEndian.Uint16(tcp))
	s.Destination = netip.AddrPortFrom(to, binary.BigEndian.Uint16(tcp[2:]))
	s.Sequence, s.Class = binary.BigEndian.Uint32(tcp[4:]), Class(packet)
}

// Class returns an IP packet's TOS or traffic class.
func Class(packet []byte) uint8 {
	switch {
	case len(packet) < 2:
		return 0
	case packet[0]>>4 == 6:
		return packet[0]<<4 | packet[1]>>4
	}
	return packet[1]
}

// parseIP returns no segment for anything but unfragmented TCP.
func parseIP(p []byte) (from, to netip.Addr, tcp []byte) {
	var next byte
	var at int
	switch {
	case len(p) >= 20 && p[0]>>4 == 4 && binary.BigEndian.Uint16(p[6:])&0x3fff == 0:
		from, to = netip.AddrFrom4([4]byte(p[12:])), netip.AddrFrom4([4]byte(p[16:]))
		next, at = p[9], int(p[0]&0xf)*4
	case len(p) >= 40 && p[0]>>4 == 6:
		from, to = netip.AddrFrom16([16]byte(p[8:])), netip.AddrFrom16([16]byte(p[24:]))
		next, at = p[6], 40
		for (next == hopByHop || next == routingHeader || next == destinationOptions) && at+2 <= len(p) {
			next, at = p[at], at+8+int(p[at+1])*8
		}
	}
	if next != protocolTCP || at > len(p) {
		return from, to, nil
	}
	return from, to, p[at:]
}
