package dns

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/netns"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	ctGet = unix.NFNL_SUBSYS_CTNETLINK<<8 | 1

	ctTupleOriginal, ctTupleReply = 1, 2
	ctTupleIP, ctTupleProto       = 1, 2

	ctIPv4Source, ctIPv4Destination = 1, 2
	ctIPv6Source, ctIPv6Destination = 3, 4

	ctProtoNumber, ctSourcePort, ctDestinationPort = 1, 2, 3

	nfgenmsgSize = 4
)

// originalServer returns the address that client sent to before it was
// redirected to local. It is invalid if the kernel knows of no such flow.
//
// SO_ORIGINAL_DST works only for TCP, so this asks conntrack for the flow whose
// replies go from local to client.
func originalServer(ns *netns.NS, protocol uint8, client, local netip.AddrPort) (netip.AddrPort, error) {
	request, err := flowRequest(protocol, local, client)
	if err != nil {
		return netip.AddrPort{}, err
	}
	fd, err := ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("opening conntrack: %w", err)
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, request); err != nil {
		return netip.AddrPort{}, fmt.Errorf("asking conntrack: %w", err)
	}
	// The kernel has answered by the time that the write returns.
	reply := make([]byte, 2048)
	n, _, err := unix.Recvfrom(fd, reply, unix.MSG_DONTWAIT)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("reading conntrack: %w", err)
	}
	return parseFlow(reply[:n])
}

func flowRequest(protocol uint8, from, to netip.AddrPort) ([]byte, error) {
	source, destination := uint16(ctIPv6Source), uint16(ctIPv6Destination)
	if from.Addr().Is4() {
		source, destination = ctIPv4Source, ctIPv4Destination
	}
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.Nested(ctTupleReply, func(e *netlink.AttributeEncoder) error {
		e.Nested(ctTupleIP, func(e *netlink.AttributeEncoder) error {
			e.Bytes(source, from.Addr().AsSlice())
			e.Bytes(destination, to.Addr().AsSlice())
			return nil
		})
		e.Nested(ctTupleProto, func(e *netlink.AttributeEncoder) error {
			e.Uint8(ctProtoNumber, protocol)
			e.Uint16(ctSourcePort, from.Port())
			e.Uint16(ctDestinationPort, to.Port())
			return nil
		})
		return nil
	})
	attributes, err := e.Encode()
	if err != nil {
		return nil, err
	}
	data := append([]byte{byte(sock.Family(from.Addr())), unix.NFNETLINK_V0, 0, 0}, attributes...)
	header := netlink.Header{Length: uint32(unix.NLMSG_HDRLEN + len(data)), Type: ctGet, Flags: netlink.Request}
	return netlink.Message{Header: header, Data: data}.MarshalBinary()
}

func parseFlow(reply []byte) (netip.AddrPort, error) {
	if len(reply) < unix.NLMSG_HDRLEN+nfgenmsgSize {
		return netip.AddrPort{}, errors.New("conntrack's reply is too short")
	}
	body := reply[unix.NLMSG_HDRLEN:]
	if binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR {
		if errno := unix.Errno(-int32(binary.NativeEndian.Uint32(body))); errno != unix.ENOENT {
			return netip.AddrPort{}, fmt.Errorf("asking conntrack: %w", errno)
		}
		return netip.AddrPort{}, nil
	}
	tuple := attribute(body[nfgenmsgSize:], ctTupleOriginal)
	addresses := attribute(tuple, ctTupleIP)
	ip, ok := netip.AddrFromSlice(append(attribute(addresses, ctIPv4Destination), attribute(addresses, ctIPv6Destination)...))
	port := attribute(attribute(tuple, ctTupleProto), ctDestinationPort)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}, errors.New("conntrack's reply names no destination")
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(port)), nil
}

// attribute returns the value of one attribute in a list, or nil.
func attribute(list []byte, kind uint16) []byte {
	d, err := netlink.NewAttributeDecoder(list)
	for err == nil && d.Next() {
		if d.Type() == kind {
			return d.Bytes()
		}
	}
	return nil
}
