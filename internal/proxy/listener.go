package proxy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

const (
	noSocket = handover.NoSocket
	// backlog is cut down to net.core.somaxconn by the kernel.
	backlog = 4096
	// acceptBatch is how many connections a listener accepts before it gives way.
	acceptBatch = 16
	// acceptRetry is the pause after the kernel has run out of something.
	acceptRetry = 100 * time.Millisecond
)

// listener accepts connections on its pod's home loop.
type listener struct {
	handover.Listener
	home      *shard
	retry     loop.Timer
	scheduled bool
	closed    bool
}

// roles are the listeners that the pod should have.
func (pod *pod) roles() []handover.Role {
	config := pod.proxy.config
	switch {
	case !pod.captured():
		return []handover.Role{handover.RoleHBONE}
	case !config.Proxy:
		return nil
	case config.Decisions.SOCKS5:
		return []handover.Role{handover.RoleOutbound, handover.RolePlaintext, handover.RoleHBONE, handover.RoleSOCKS5}
	}
	return []handover.Role{handover.RoleOutbound, handover.RolePlaintext, handover.RoleHBONE}
}

// listen opens the listeners that the pod lacks.
func (pod *pod) listen() error {
	pod.mu.Lock()
	defer pod.mu.Unlock()
	for _, sh := range pod.shards {
		sh.Post(func() { sh.draining = false })
	}
	for _, role := range pod.roles() {
		if slices.ContainsFunc(pod.listeners, func(l *listener) bool { return l.Role == role }) {
			continue
		}
		state, err := pod.openListener(role)
		if err == nil {
			err = pod.startListener(state)
		}
		if err != nil {
			return err
		}
	}
	pod.openGate()
	return pod.listenDNS()
}

func (pod *pod) openListener(role handover.Role) (handover.Listener, error) {
	if role == handover.RoleSOCKS5 {
		return pod.bindListener(role, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), wellknown.SOCKS5Port))
	}
	port := [...]uint16{
		handover.RoleOutbound: wellknown.OutboundPort, handover.RolePlaintext: wellknown.InboundPort, handover.RoleHBONE: wellknown.HBONEPort,
	}[role]
	if pod.proxy.config.Sockets.IPv6 {
		state, err := pod.bindListener(role, netip.AddrPortFrom(netip.IPv6Unspecified(), port))
		if !errors.Is(err, unix.EAFNOSUPPORT) {
			return state, err
		}
		pod.proxy.metrics.sayNoIPv6()
	}
	return pod.bindListener(role, netip.AddrPortFrom(netip.IPv4Unspecified(), port))
}

func (pod *pod) bindListener(role handover.Role, address netip.AddrPort) (handover.Listener, error) {
	sockets, domain := &pod.proxy.config.Sockets, sock.Family(address.Addr())
	fd, err := pod.tcpSocket(domain)
	if err != nil {
		return handover.Listener{}, fmt.Errorf("port %d: %w", address.Port(), err)
	}
	state := handover.Listener{Role: role, FD: fd}
	if domain == unix.AF_INET6 {
		err = sock.SetOption(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0)
	}
	// Capture with eBPF needs the option even where the client's address is not kept.
	refused := sock.SetTransparent(fd, domain)
	state.Transparent = refused == nil && sockets.OriginalSource != env.Disabled
	if refused != nil && sockets.OriginalSource == env.Required {
		err = errors.Join(err, fmt.Errorf("ENABLE_ORIG_SRC needs CAP_NET_RAW or CAP_NET_ADMIN: %w", refused))
	}
	if err == nil {
		err = sock.Listen(fd, address, sockets.ReusePort, backlog)
	}
	if err != nil {
		unix.Close(fd)
		return handover.Listener{}, fmt.Errorf("port %d: %w", address.Port(), err)
	}
	return state, nil
}

// startListener takes over the socket. The caller holds pod.mu.
func (pod *pod) startListener(state handover.Listener) error {
	l := &listener{Listener: state, home: pod.shards[0]}
	l.retry.Fire = l.Turn
	// These are set here since a listener may come from an older proxy.
	if l.Role == handover.RolePlaintext {
		_ = sock.SetOption(l.FD, unix.SOL_TCP, unix.TCP_SAVE_SYN, 1) // Without it, tunnels come to port 15008.
	} else if l.Role != handover.RoleHBONE {
		_ = limitSegments(l.FD) // Without it, applications only have larger buffers.
	}
	err := errPodStopped
	if pod.ctx.Err() == nil {
		l.home.Call(func() { err = l.home.Watch(l.FD, l) })
	}
	if err != nil {
		unix.Close(l.FD)
		return err
	}
	if l.Role == handover.RolePlaintext {
		pod.keepsSource.Store(l.Transparent)
	}
	pod.listeners = append(pod.listeners, l)
	return nil
}

func (pod *pod) closeListeners() {
	pod.mu.Lock()
	defer pod.mu.Unlock()
	pod.closeListenersLocked()
	pod.gate.close()
}

func (pod *pod) closeListenersLocked() {
	for _, l := range pod.listeners {
		l.home.Call(l.close)
	}
	pod.listeners = nil
	pod.closeDNS()
}

func (l *listener) close() {
	// The last close resets the connections that are waiting to be accepted.
	for n, more := 0, true; more && n < backlog && l.home.pod.ctx.Err() == nil; n++ {
		more = l.acceptOne()
	}
	l.closed = true
	l.home.Stop(&l.retry)
	l.home.Unwatch(l.FD)
	unix.Close(l.FD)
}

// Ready implements loop.Handler.
func (l *listener) Ready(uint32) {
	if !l.scheduled {
		l.Turn()
	}
}

// Turn implements loop.Task.
func (l *listener) Turn() {
	l.scheduled = false
	for range acceptBatch {
		if l.closed || !l.acceptOne() {
			return
		}
	}
	l.scheduled = true
	l.home.Later(l)
}

// acceptOne reports whether more connections may be waiting.
func (l *listener) acceptOne() bool {
	pod := l.home.pod
	// The successor may already be passing SYNs, whose sockets would be dialled for again here.
	if pod.gate.offered && (l.Role == handover.RoleOutbound || l.Role == handover.RolePlaintext) {
		return false
	}
	fd, client, errno := sock.Accept(l.FD)
	switch errno {
	case 0:
	case unix.EAGAIN:
		return false
	case unix.ECONNABORTED, unix.EINTR:
		return true
	default: // no new edge comes for a connection that stays in the queue
		pod.proxy.metrics.reached(pod, limitDescriptors)
		l.home.Start(&l.retry, acceptRetry)
		return false
	}

	f := ends{client: client, inbound: l.Role == handover.RolePlaintext}
	if f.inbound || l.Role == handover.RoleOutbound {
		f.destination = sock.OriginalDestination(fd, client.Addr())
		if local := sock.LocalAddress(fd); local != f.destination && !local.Addr().IsLoopback() {
			// A transparent socket would take the packets of another connection from the same port, which NAT has
			// yet to change. Our agent prevents that, but istio-cni does not.
			_ = sock.ClearTransparent(fd)
		}
		if f.inbound {
			f.destination = pod.unalias(f.destination)
		}
		if pod.gate.arrive(f, fd) {
			return true
		}
	}
	if l.Role == handover.RoleHBONE {
		f.inbound, f.destination = true, sock.LocalAddress(fd)
	}
	t := f.ticket()
	if !pod.admit(t, f.path()) {
		unix.Close(fd)
		return true
	}
	role := l.Role
	if role == handover.RolePlaintext && isTunnel(fd, client) {
		role = handover.RoleHBONE
	}
	sh := l.chooseShard(role)
	sh.run(l.home, func() { l.dispatch(role, &caller{ends: f, fd: fd, shard: sh}, t) })
	return true
}

// chooseShard spreads tunnels evenly, since each may carry many connections.
func (l *listener) chooseShard(role handover.Role) *shard {
	if role == handover.RoleHBONE {
		return l.home.pod.nextShard()
	}
	return l.home.idleShard()
}

func (l *listener) dispatch(role handover.Role, c *caller, t ticket) {
	switch sh := c.shard; role {
	case handover.RoleOutbound:
		sh.startOutbound(c, t)
	case handover.RolePlaintext:
		sh.startPlaintext(c, l.Transparent, t)
	case handover.RoleHBONE:
		sh.acceptLink(c, l.Transparent, t)
	case handover.RoleSOCKS5:
		sh.startSOCKS5(c.fd, c.client, t)
	}
}
