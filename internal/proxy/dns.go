package proxy

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/dns"
)

// queryDrain is how long queries in progress may go on after their sockets
// have been given up.
const queryDrain = 5 * time.Second

// podDNS is a pod's part in the DNS proxy. The pod's mutex guards it.
type podDNS struct {
	sockets  []int // owned by attached
	attached *dns.Attachment
	draining []*dns.Attachment
}

func (p *Proxy) setUpDNS() error {
	c := p.config
	resolver := dns.ResolverOptions{IPv6: c.Sockets.IPv6}
	if c.Dedicated {
		resolver.Mark = c.Sockets.Mark
	}
	p.resolver = dns.NewResolver(resolver)
	if !c.DNS.Enabled {
		return nil
	}
	options := dns.Options{
		Store: p.store, ClusterDomain: c.ClusterDomain, Network: c.Network, PreferredNamespace: c.DNS.PreferredNamespace,
		IPv6: c.Sockets.IPv6, RefuseUnknown: c.Decisions.RefuseUnknown, Registerer: p.registry, Log: p.logs.Logger("dns"),
	}
	if p.xds != nil {
		options.Synced = p.xds.Ready()
	}
	var err error
	if options.Fallback, err = dns.ReadServers("/etc/resolv.conf"); err != nil {
		options.Log.Warn("queries sent straight to the proxy's DNS port cannot be forwarded", "error", err)
	}
	p.nameServers = options.Fallback
	p.dns, err = dns.NewServer(options)
	return err
}

func (pod *pod) lacksDNS() bool {
	return pod.proxy.dns != nil && pod.captured() && pod.dns.attached == nil && pod.ctx.Err() == nil
}

func (pod *pod) listenDNS() error {
	if !pod.lacksDNS() {
		return nil
	}
	c := pod.proxy.config
	sockets, err := dns.Listen(pod.ns, dns.ListenOptions{
		Address: c.DNS.Address, Port: c.DNS.Port, IPv6: c.Sockets.IPv6, Mark: c.Sockets.Mark, ReusePort: c.Sockets.ReusePort,
	})
	if err != nil {
		return err
	}
	return pod.attachDNS(sockets)
}

// attachDNS takes over the sockets.
func (pod *pod) attachDNS(sockets []int) (err error) {
	p := pod.proxy
	pod.dns.attached, err = p.dns.Attach(dns.Pod{
		UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name, NS: pod.ns, Tunnel: pod.tunnelQueries, Mark: p.config.Sockets.Mark, Sockets: sockets, Lookups: &pod.lookups,
		Workload: func() *mesh.Workload { return pod.workload(p.store.Snapshot()) },
	})
	if err == nil {
		pod.dns.sockets = sockets
	}
	return err
}

// tunnelQueries connects to a name server that is in the mesh, or that is outside the cluster and so a matter for
// egress. For any other it returns neither a connection nor an error.
func (pod *pod) tunnelQueries(ctx context.Context, client, server netip.AddrPort) (*os.File, error) {
	p, sh, t := pod.proxy, pod.shards[0], ticket{descriptors: 1}
	snapshot := p.store.Snapshot()
	w := pod.workload(snapshot)
	if w == nil {
		return nil, nil
	}
	c := mesh.Outbound{Source: w, SourceIP: client.Addr(), Destination: server}
	leaves := snapshot.Egress(c).Outside && !slices.Contains(p.nameServers, server)
	if route, err := snapshot.Route(p.config.Decisions, c); !leaves && (err != nil || route.Protocol == mesh.TCP) {
		return nil, nil
	}
	pair, err := tunnel.SocketPair()
	if err != nil {
		return nil, err
	}
	pod.keep(t)
	outcome := make(chan error, 1)
	if !sh.Post(func() {
		sh.startOutbound(&caller{ends: ends{client: client, destination: server}, fd: pair[0], shard: sh, outcome: outcome}, t)
	}) {
		pod.release(t)
		unix.Close(pair[0])
		outcome <- errPodStopped
	}
	select {
	case err = <-outcome:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		unix.Close(pair[1])
		return nil, err
	}
	return os.NewFile(uintptr(pair[1]), server.String()), nil
}

// closeDNS lets queries in progress finish, unless the pod has stopped.
func (pod *pod) closeDNS() {
	if a := pod.dns.attached; a != nil {
		pod.dns = podDNS{draining: append(pod.dns.draining, a)}
		done := pod.markBusy()
		pod.proxy.offloaded.Go(func() {
			defer done()
			ctx, cancel := context.WithTimeout(pod.ctx, queryDrain)
			defer cancel()
			a.Drain(ctx)
		})
	}
	if pod.ctx.Err() != nil {
		for _, a := range pod.dns.draining {
			a.Close()
		}
		pod.dns.draining = nil
	}
}
