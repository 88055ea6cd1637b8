package nfqueue

import (
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Numbers from linux/netfilter/nfnetlink_queue.h and linux/netfilter.h.
const (
	messagePacket, messageVerdict, messageConfig                 = 0, 1, 2
	packetHeader, verdictHeader, packetMark, outDevice, payload  = 1, 2, 3, 6, 10
	configCommand, configParams, configLength, configMask, flags = 1, 2, 3, 4, 5
	commandBind, copyPacket, keepOffloads                        = 1, 2, 1 << 2
	verdictDrop, verdictAccept, verdictRepeat                    = 0, 1, 4

	headers = unix.NLMSG_HDRLEN + 4
	// copied is enough for the IP and TCP headers of any ordinary SYN.
	copied = 128
	// messageSize is what the kernel charges a socket for one packet's message, rounded up.
	messageSize = 2048
)

// Bind makes fd, a non-blocking NETLINK_NETFILTER socket, the reader of some queues. Each holds up to length packets,
// and drops further ones. A queue that has a reader already gives EPERM.
func Bind(fd, length int, queues ...uint16) error {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, length*messageSize/2) != nil {
		// In a user namespace net.core.rmem_max is the limit. A SYN that finds no room is sent again.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, length*messageSize/2)
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_NO_ENOBUFS, 1); err != nil {
		return err
	}
	for _, queue := range queues {
		m := begin(nil, messageConfig, queue)
		m = attribute(m, configCommand, commandBind<<24)
		m = attribute(m, configParams, copied, copyPacket<<24)
		m = attribute(m, configLength, uint32(length))
		m = attribute(m, configMask, keepOffloads)
		m = attribute(m, flags, keepOffloads)
		if err := errors.Join(send(fd, m), refusal(fd)); err != nil {
			return fmt.Errorf("bind netfilter queue %d: %w", queue, err)
		}
	}
	return nil
}

// refusal returns the error that the kernel has left in the socket, if any. It reads no packet.
func refusal(fd int) error {
	var reply [unix.NLMSG_HDRLEN + 4]byte
	n, _, _ := unix.Recvfrom(fd, reply[:], unix.MSG_PEEK)
	if n == len(reply) && binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR {
		return unix.Errno(-int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])))
	}
	return nil
}

// Reader has the buffers for reading several packets in one call. Any number of sockets may share one, on one goroutine.
type Reader struct {
	buffers [batch][512]byte
	vectors [batch]unix.Iovec
	headers [batch]struct {
		unix.Msghdr
		length uint32
	}
	syns [batch]SYN
}

const batch = 16

// Read returns packets that are waiting, which are valid until the next call, and whether there may be more.
func (r *Reader) Read(fd int) (syns []SYN, more bool) {
	if r.vectors[0].Base == nil {
		for i := range batch {
			r.vectors[i].Base, r.headers[i].Iov = &r.buffers[i][0], &r.vectors[i]
			r.vectors[i].SetLen(len(r.buffers[i]))
			r.headers[i].SetIovlen(1)
		}
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(&r.headers)), batch, unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return nil, false
	}
	syns = r.syns[:0]
	for i := range int(n) {
		// The other kind of message says that a verdict came for a packet that the kernel had dropped.
		if syn, ok := decode(r.buffers[i][:r.headers[i].length]); ok {
			syns = append(syns, syn)
		}
	}
	return syns, n == batch
}

func decode(m []byte) (syn SYN, ok bool) {
	if len(m) < headers || binary.NativeEndian.Uint16(m[4:]) != unix.NFNL_SUBSYS_QUEUE<<8|messagePacket {
		return syn, false
	}
	syn.Queue = binary.BigEndian.Uint16(m[headers-2:])
	for m = m[headers:]; len(m) >= unix.NLA_HDRLEN+4; {
		size := int(binary.NativeEndian.Uint16(m))
		if size < unix.NLA_HDRLEN || size > len(m) {
			break
		}
		switch word := binary.BigEndian.Uint32(m[unix.NLA_HDRLEN:]); binary.NativeEndian.Uint16(m[2:]) {
		case packetHeader:
			syn.ID, ok = word, true
		case packetMark:
			syn.Mark = word
		case outDevice:
			syn.Device = int(word)
		case payload:
			syn.parse(m[unix.NLA_HDRLEN:size])
		}
		m = m[min((size+3)&^3, len(m)):]
	}
	return syn, ok
}

// A verdict can only be lost for lack of memory, and its client then sends the SYN again.

// Accept lets a packet go on to the next chain.
func (p Packet) Accept(fd int) { p.decide(fd, verdictAccept) }

// AcceptMarked gives it another mark first.
func (p Packet) AcceptMarked(fd int, mark uint32) { p.decide(fd, verdictAccept, mark) }

// Repeat sends a packet through its chain again, with another mark.
func (p Packet) Repeat(fd int, mark uint32) { p.decide(fd, verdictRepeat, mark) }

// Drop discards a packet.
func (p Packet) Drop(fd int) { p.decide(fd, verdictDrop) }

func (p Packet) decide(fd int, verdict uint32, mark ...uint32) {
	var room [64]byte
	m := attribute(begin(room[:0], messageVerdict, p.Queue), verdictHeader, verdict, p.ID)
	if len(mark) > 0 {
		m = attribute(m, packetMark, mark...)
	}
	_ = send(fd, m)
}

func begin(m []byte, kind, queue uint16) []byte {
	m = append(m, make([]byte, headers)...)
	binary.NativeEndian.PutUint16(m[4:], unix.NFNL_SUBSYS_QUEUE<<8|kind)
	binary.NativeEndian.PutUint16(m[6:], unix.NLM_F_REQUEST)
	binary.BigEndian.PutUint16(m[headers-2:], queue)
	return m
}

func attribute(m []byte, kind uint16, words ...uint32) []byte {
	size := unix.NLA_HDRLEN + 4*len(words)
	m = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(m, uint16(size)), kind)
	for _, word := range words {
		m = binary.BigEndian.AppendUint32(m, word)
	}
	return m
}

func send(fd int, m []byte) error {
	binary.NativeEndian.PutUint32(m, uint32(len(m)))
	if _, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&m[0])), uintptr(len(m)), 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
