package proxy

import (
	"context"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/loop"
	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/identity"
)

// poolKey says which connections may share a tunnel. It names the workload as
// well as its address, so a tunnel is never used for a pod that has merely
// inherited the IP of the one that it was verified for.
type poolKey struct {
	Source     string // our identity
	Workload   string // the next hop's UID
	Address    netip.AddrPort
	Identities string // of which the next hop must have one, if it is known
	AppPort    bool   // Address has the application's port
}

func newPoolKey(from *mesh.Workload, route *mesh.Route) poolKey {
	key := poolKey{Source: from.Identity, Address: route.NextHop, Identities: joinIdentities(route.Identities)}
	if route.Workload != nil {
		key.Workload = route.Workload.UID()
	}
	return key
}

// No URI in a certificate can hold the separator.
func joinIdentities(ids []string) string { return strings.Join(ids, "\n") }
func (k poolKey) identities() []string   { return strings.Split(k.Identities, "\n") }

// linkState is what the proxy knows about a tunnel.
type linkState struct {
	Peer identity.Peer
	// Expires is when the first of the two certificates does.
	Expires time.Time
	// Local is the socket's address, or the one that a server's client dialled. An inner client has none.
	Local netip.AddrPort

	// Of a client:
	Key   poolKey
	Inner bool // it runs inside another tunnel, for one connection

	// Of a server:
	Server      bool
	Remote      netip.AddrPort
	Transparent bool
}

// link is one tunnel of a pod.
type link struct {
	linkState
	shard  *shard
	tunnel *tunnel.Tunnel
	// proven is set once the tunnel has carried a connection. If it then turns
	// out to be dead, a new tunnel to the same peer is worth a try.
	proven bool
	// listed says that the mesh has had a record of the peer.
	listed bool
	retire loop.Timer
}

func (s *linkState) ticket() ticket { return ticket{peer: s.Remote.Addr(), descriptors: 1} }

func (sh *shard) tunnelConfig(s *linkState) *tunnel.Config {
	if s.Server {
		return &sh.pod.server
	}
	return &sh.pod.client
}

func (sh *shard) addLink(l *link) {
	sh.links[l] = struct{}{}
	l.listed = l.peerRecord() != nil
	l.limitAge()
	sh.pod.keep(l.ticket())
	if !l.Server {
		sh.pod.proxy.clients.set(l.Local, sh.Worker)
	}
}

func (l *link) forget() {
	delete(l.shard.links, l)
	l.shard.Stop(&l.retire)
	l.shard.pool.Prune(l.Key)
	l.shard.pod.release(l.ticket())
	if !l.Server {
		l.shard.pod.proxy.clients.set(l.Local, nil)
	}
}

// TunnelClosed implements tunnel.Owner.
func (l *link) TunnelClosed(_ *tunnel.Tunnel, err error) {
	l.forget()
	if pod := l.shard.pod; err != nil {
		pod.proxy.log.Debug("tunnel closed", "pod", pod.String(), "peer", l.Peer.ID, "error", err)
	}
}

func (l *link) peerRecord() *mesh.Workload {
	p := l.shard.pod.proxy
	if l.Server {
		return p.store.Snapshot().WorkloadAt(p.config.Network, l.Remote.Addr())
	}
	return p.store.Snapshot().Workload(l.Key.Workload)
}

// peerGone reports whether a silent tunnel's peer is known to be deleted or unready.
func peerGone(owner tunnel.Owner) bool {
	l := owner.(*link)
	if w := l.peerRecord(); w != nil {
		return !w.Healthy
	}
	return l.listed
}

// dialLink makes a tunnel for the pool.
func (sh *shard) dialLink(key poolKey, done func(*tunnel.Tunnel, error)) {
	if sh.stopped {
		done(nil, errPodStopped)
		return
	}
	var from source
	if key.AppPort {
		from = source{addr: unspecifiedLike(key.Address.Addr()), tunnel: true, tries: allTries}
	}
	d := new(dial)
	if key.unknownPeer() {
		d.deadline = sh.Now() + min(offerWait, sh.pod.proxy.config.Limits.ConnectTimeout)
	}
	sh.dialling[key] = d
	d.start(sh, from, key.Address, func(fd int, err error) {
		delete(sh.dialling, key)
		if err != nil {
			done(nil, err)
			return
		}
		if key.AppPort {
			_ = setClass(fd, sock.Family(key.Address.Addr()), 0) // Only the SYN needs it.
		}
		sh.secureLink(fd, linkState{Key: key, Local: sock.LocalAddress(fd)}, done)
	})
}

func (sh *shard) acceptLink(c *caller, transparent bool, t ticket) {
	pod, p, fd, client := sh.pod, sh.pod.proxy, c.fd, c.client
	reached := pod.handshakes.take(t, p.config.Limits.Handshakes, int(p.descriptors.limit))
	if reached != "" {
		p.metrics.reached(pod, limitHandshakes)
		pod.turnAway(c.path(), limitError(limitHandshakes))
		unix.Close(fd)
		pod.release(t)
		return
	}
	state := linkState{Server: true, Local: c.destination, Remote: client, Transparent: transparent}
	sh.secureLink(fd, state, func(_ *tunnel.Tunnel, err error) {
		pod.handshakes.add(t, -1)
		pod.release(t)
		if err != nil {
			pod.turnAway(c.path(), err)
		}
	})
}

// secureLink takes over fd, and makes it a tunnel.
func (sh *shard) secureLink(fd int, state linkState, done func(*tunnel.Tunnel, error)) {
	if sh.stopped {
		unix.Close(fd)
		done(nil, errPodStopped)
		return
	}
	outlastPartitions(fd, sh.pod.proxy.config.Limits.DeadTimeout)
	sh.offload(func(ctx context.Context) func() {
		l := &link{linkState: state, shard: sh}
		fd, records, err := sh.pod.handshake(ctx, fd, &l.linkState)
		return func() {
			if err == nil {
				err = l.start(fd, records)
			}
			done(l.tunnel, err)
			if err == nil && sh.draining {
				l.tunnel.Drain()
			}
		}
	})
}

// start takes over fd, whose handshake is over.
func (l *link) start(fd int, records *tlsrecord.Conn) (err error) {
	sh := l.shard
	switch {
	case sh.stopped:
		unix.Close(fd)
		return errPodStopped
	case sh.pod.proxy.certs.Revoked(l.Peer):
		unix.Close(fd)
		return identity.ErrRevoked
	}
	if l.tunnel, err = sh.NewTunnel(fd, records, sh.tunnelConfig(&l.linkState), l); err != nil {
		return err
	}
	sh.addLink(l)
	return nil
}
