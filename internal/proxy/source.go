package proxy

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns/redirect"
)

// source is where a dial comes from. The zero value leaves all to the kernel.
type source struct {
	addr netip.Addr
	// foreign says that addr is a client's. clientPort is then that client's own, if it speaks plaintext.
	foreign    bool
	clientPort uint16
	// tries is how many ports the proxy tries itself, before it leaves the choice to the kernel.
	tries int
	// tunnel marks the SYN as that of a tunnel to an application's port, and offer as that of a dial that could be one.
	tunnel, offer bool
	// toApp says that the dial stays inside the pod.
	toApp  bool
	device int
	mark   uint32
}

// The kernel's choice of port would come out of the pod's own ephemeral range,
// and stay taken for the minute of its TIME_WAIT. A port that is named can be
// used again at once. So the proxy names ports from above that range, and turns
// to others only when a pair of addresses has thousands of connections open.
const (
	firstUnprivileged, firstEphemeral, firstHigh, endOfDials = 1024, 32768, 61000, wellknown.FirstTunnelPort

	highTries, lowTries, allTries = 4, 12, 76

	// kernelDials is how often in a minute a shard dials one address outside the
	// mesh from the ports that the application would have used.
	kernelDials, maxCounted = 1024, 1024
)

func (pod *pod) choosePort(from source, try int) uint16 {
	between := func(first, end uint32) uint16 { return uint16(first + rand.N(end-first)) }
	switch {
	case from.tunnel:
		return between(wellknown.FirstTunnelPort, 1<<16)
	case try == 0: // In turn, so that a port rests for as long as it can.
		return uint16(firstHigh + pod.lastPort.Add(1)%(endOfDials-firstHigh))
	case try < highTries:
		return between(firstHigh, endOfDials)
	case try < lowTries:
		return between(firstUnprivileged, firstEphemeral)
	}
	return between(firstUnprivileged, endOfDials)
}

// clashes reports whether a dial in a client's name would meet a connection of
// that client's own: one that is older than the enrolment, or captured without NAT.
func (pod *pod) clashes(from source, port uint16, to netip.AddrPort) bool {
	if !from.foreign {
		return false
	}
	other, _ := pod.findSocket(to, netip.AddrPortFrom(from.addr, port), 0)
	return port == from.clientPort || other.State != 0 && other.State != unix.BPF_TCP_TIME_WAIT
}

// apply prepares fd to connect from a port, or from the kernel's choice if that is 0.
func (from source) apply(fd, domain int, port uint16) (err error) {
	if from.mark != 0 {
		err = sock.SetMark(fd, int(from.mark))
	}
	if from.device != 0 {
		err = errors.Join(err, sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, from.device))
	}
	if from.tunnel {
		err = errors.Join(err, setClass(fd, domain, wellknown.TunnelClass))
	}
	if from.offer {
		err = errors.Join(err, setClass(fd, domain, wellknown.OfferClass))
	}
	if from.toApp {
		err = errors.Join(err, limitSegments(fd))
	}
	if from.foreign {
		err = errors.Join(err, sock.SetTransparent(fd, domain))
	}
	if err != nil || !from.addr.IsValid() {
		return err
	}
	if port != 0 {
		return errors.Join(sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), sock.Bind(fd, netip.AddrPortFrom(from.addr, port)))
	}
	// Without a port, connect picks one that is free for this destination, instead of bind picking one that is free for all.
	err = errors.Join(sock.SetOption(fd, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1), sock.Bind(fd, netip.AddrPortFrom(from.addr, 0)))
	if errors.Is(err, unix.EADDRNOTAVAIL) { // The application uses an address that the pod does not have.
		return nil
	}
	return err
}

func unspecifiedLike(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// dialFrom shows the application its client's address, where that can be done.
func (in *inbound) dialFrom() source {
	client, app := in.Source.Addr(), in.Actual.Addr()
	switch {
	case app.IsLoopback():
		return source{toApp: true}
	case !in.transparent || client == app || client.Is4() != app.Is4():
		return source{addr: app, tries: highTries, toApp: true}
	}
	from := source{addr: client, foreign: true, tries: allTries, toApp: true}
	if in.caller == nil {
		return from
	}
	from.clientPort = in.Source.Port()
	// A SYN that was held shows that the pod has our rules, and the lack of this mark that they use NAT.
	origin := &in.caller.origin
	if origin.Source.IsValid() && origin.Mark&redirect.MarkMask != redirect.ReturnMark && in.shard.pod.proxy.config.Sockets.Mark == redirect.ProxyMark {
		from.mark = redirect.ProxyMark | wellknown.OwnZoneBit
	}
	return from
}

// dialFrom makes a dial without a tunnel leave the pod as the application's own
// connection would have: from its address, by its interface and by its mark.
func (o *outbound) dialFrom() source {
	origin, sh := &o.caller.origin, o.shard
	if !origin.Local() || o.Source.Addr().Is4() != o.Actual.Addr().Is4() {
		return source{}
	}
	own, _ := sh.pod.findSocket(o.Source, o.Destination, origin.Device)
	from := source{addr: o.Source.Addr(), device: own.Device}
	if own.Mark != 0 && sh.pod.proxy.config.Sockets.Mark == redirect.ProxyMark {
		// The mark takes effect after connect has looked for a route, and with an interface named it always finds one.
		from.mark, from.device = carrying(own.Mark), origin.Device
	}
	if sh.countDial(o.Actual) > kernelDials {
		from.tries = highTries
	}
	return from
}

// carrying returns the proxy's mark with an application's inside it, or with as much of that as there is room for.
func carrying(mark uint32) uint32 {
	if mark < wellknown.CarryBit>>wellknown.CarryShift {
		return wellknown.CarryBit | mark<<wellknown.CarryShift | redirect.ProxyMark
	}
	return mark&^(wellknown.CarryBit|redirect.MarkMask) | redirect.ProxyMark
}

// countDial returns how often an address has been dialled in this minute.
func (sh *shard) countDial(to netip.AddrPort) int {
	if sh.dials == nil || sh.Now()-sh.dialsSince > time.Minute || len(sh.dials) == maxCounted {
		sh.dials, sh.dialsSince = map[netip.AddrPort]int{}, sh.Now()
	}
	sh.dials[to]++
	return sh.dials[to]
}
