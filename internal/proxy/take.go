package proxy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// expect notes the pods whose listeners a predecessor will send, so that the
// proxy opens none of its own there.
func (p *Proxy) expect(pods map[string]handover.Pod) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inherited = map[string]bool{}
	for uid := range pods {
		p.inherited[uid] = true
	}
}

// takeOver waits until the proxy can do all that its predecessor does, and then
// adopts its listeners and connections. However that goes, every pod has
// listeners afterwards. It reports whether the handover was finished.
func (p *Proxy) takeOver(ctx context.Context, predecessor *handover.Predecessor, agent *ztunnelapi.Client) bool {
	if !poll(ctx, 5*time.Millisecond, func() bool { return !predecessor.Alive() || p.caughtUp(predecessor, agent) }) {
		return false
	}
	p.waitFor("handover")
	start, adopted := time.Now(), 0
	err := predecessor.Take(ctx, func(parcel *handover.Parcel) (func(), error) {
		if err := checkParcel(parcel); err != nil {
			return nil, err
		}
		if parcel.Pod == "" {
			return func() {
				p.traffic.AddTotals(each(parcel.Totals, unpackTotals))
				p.flows.Inherit(each(parcel.Coverage, func(c handover.Coverage) flow.Coverage { return flow.Coverage(c) }), each(parcel.Flows, unpackFlow))
			}, nil
		}
		pod, err := p.podFor(parcel)
		if err != nil {
			return nil, err
		}
		return func() {
			for _, c := range parcel.Conns() {
				adopted++
				p.metrics.adopted.Inc()
				if c.Record != nil {
					p.traffic.CountTaken(unpackLabels(c.Record.Facts.Labels))
				}
			}
			pod.adopt(parcel)
		}, nil
	})
	if err != nil {
		p.log.Warn("the handover did not finish", "connections", adopted, "error", err)
	} else {
		p.log.Info("took over from the previous proxy", "connections", adopted, "duration", time.Since(start).String())
	}
	p.expect(nil)
	for _, pod := range p.agentPods() {
		pod.gate.home.Call(pod.gate.dropUnclaimed)
	}
	p.listenEverywhere()
	return err == nil
}

// podFor returns the pod that a parcel belongs to. If the agent lists the pod
// but could not send its namespace, the predecessor's is used.
func (p *Proxy) podFor(parcel *handover.Parcel) (*pod, error) {
	if w := parcel.Workload; w != nil && p.lacksNetns(parcel.Pod) {
		fd, err := unix.FcntlInt(uintptr(w.NetnsFD), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			err = p.addFD(ztunnelapi.Workload{UID: parcel.Pod, Name: w.Name, Namespace: w.Namespace, ServiceAccount: w.ServiceAccount}, fd)
		}
		if err != nil {
			return nil, fmt.Errorf("taking the network namespace of pod %s: %w", parcel.Pod, err)
		}
	}
	pod := p.pod(parcel.Pod)
	if pod == nil || pod.ns.ID() != netns.ID(parcel.Netns) {
		return nil, fmt.Errorf("the node agent has not sent pod %s with that network namespace", parcel.Pod)
	}
	return pod, nil
}

func (p *Proxy) caughtUp(predecessor *handover.Predecessor, agent *ztunnelapi.Client) bool {
	select {
	case <-agent.Synced():
	default:
		return false
	}
	snapshot := p.store.Snapshot()
	for _, pod := range p.agentPods() {
		if w := pod.workload(snapshot); w != nil && predecessor.Pods[pod.UID].Certified && p.certs.Lookup(w.Identity) == nil {
			p.waitFor("certificate for " + w.Identity)
			return false
		}
	}
	return true
}

func (p *Proxy) listenEverywhere() {
	for _, pod := range p.agentPods() {
		if err := pod.listen(); err != nil && pod.ctx.Err() == nil {
			p.log.Error("cannot listen in a pod", "pod", pod.String(), "error", err)
		}
	}
}

func (pod *pod) adopt(p *handover.Parcel) {
	if p.Workload != nil {
		unix.Close(p.Workload.NetnsFD)
	}
	pod.sessions.adopt(p.Affinities)
	for _, l := range p.Lookups {
		pod.lookups.Add(l.Address, mesh.Name{Host: l.Host, Trusted: l.Trusted})
	}
	pod.mu.Lock()
	// The gate comes first, since a listener may already have the socket of one of its SYNs.
	if p.Gate != nil {
		if err := pod.gate.adopt(p.Gate); err != nil {
			pod.proxy.log.Warn("cannot adopt the held SYNs", "pod", pod.String(), "error", err)
		}
	}
	for _, state := range p.Listeners {
		if !slices.Contains(pod.roles(), state.Role) {
			unix.Close(state.FD)
		} else if err := pod.startListener(state); err != nil {
			pod.proxy.log.Warn("cannot adopt a listener", "pod", pod.String(), "error", err)
		}
	}
	if len(p.DNS) == 0 || !pod.lacksDNS() {
		rawfd.CloseAll(p.DNS)
	} else if err := pod.attachDNS(p.DNS); err != nil {
		pod.proxy.log.Warn("cannot adopt the DNS sockets", "pod", pod.String(), "error", err)
	}
	pod.mu.Unlock()
	sh := pod.shards[p.Shard%len(pod.shards)]
	sh.Call(func() { sh.adopt(p) })
}

// adopt resumes a parcel's connections. Policy may have changed while they had no owner.
func (sh *shard) adopt(p *handover.Parcel) {
	pod := sh.pod
	var conns []*conn
	resume := func(state *handover.Conn, descriptors int, carrier carrier) *conn {
		c := sh.resumeConn(state, descriptors)
		c.carrier = carrier
		conns = append(conns, c)
		return c
	}
	if p.Link != nil {
		sh.adoptLink(p.Link, func(state *handover.Conn, s *tunnel.Stream) tunnel.Observer { return resume(state, 1, s) })
	}
	for _, s := range p.Streams {
		sh.ImportStream(unpackStream(s.Stream), &pod.account, func(stream *tunnel.Stream) tunnel.Observer {
			if s.Conn.Setup == nil {
				return resume(&s.Conn, 1, stream)
			}
			sh.resumeSetup(&s.Conn, nil, stream)
			return nil
		})
	}
	for _, r := range p.Relays {
		conns = append(conns, sh.resumeRelay(&r))
	}
	for _, state := range p.Setups {
		sh.resumeSetup(&state, nil, nil)
	}
	for _, c := range conns {
		c.recheck()
	}
	if sh.stopped {
		sh.stop()
	}
}

// resumeConn returns a connection with no carrier.
func (sh *shard) resumeConn(state *handover.Conn, descriptors int) *conn {
	t := ticket{descriptors: descriptors}
	if state.Path.Inbound {
		t.peer = state.Path.Source.Addr()
	}
	sh.pod.keep(t)
	c := sh.newConn(unpackPath(state.Path), t)
	if state.Record != nil {
		c.record = sh.pod.proxy.traffic.Resume(new(unpackRecord(state.Record)))
		c.resumeFlow(state)
	}
	return c
}

func (sh *shard) resumeRelay(r *handover.RelayedConn) *conn {
	j, descriptors := sh.resumeJoint(r.Conn.Joint), 2
	if j != nil {
		descriptors = 1
	}
	c := sh.resumeConn(&r.Conn, descriptors)
	if j != nil {
		c.joinWith(j)
	}
	c.carryBy(sh.ImportRelay(unpackSocket(r.Relay.Local), unpackSocket(r.Relay.Remote), &sh.pod.account, c.observer()))
	if j != nil && !c.over {
		j.catchUp()
	}
	return c
}

// resumeFlow leaves the verdict of a connection that comes without its flow to the check that follows.
func (c *conn) resumeFlow(state *handover.Conn) {
	pod := c.shard.pod
	if state.Flow != nil {
		c.flow = pod.proxy.flows.Resume(new(unpackFlowKey(*state.Flow)))
		return
	}
	snapshot := pod.proxy.store.Snapshot()
	if w := pod.workload(snapshot); w != nil && !c.Inbound && c.Protocol == mesh.TCP {
		c.Outside = snapshot.Egress(pod.outboundFrom(w, c.Source.Addr(), c.Destination)).Outside
	}
	k := pod.flowOf(&c.path)
	k.Service, k.Verdict = state.Record.Facts.Labels.Service.Hostname, flow.Allow
	c.flow = pod.proxy.flows.Open(&k)
}

func (sh *shard) adoptLink(p *handover.Link, resume func(*handover.Conn, *tunnel.Stream) tunnel.Observer) {
	l, proxy := &link{linkState: unpackLinkState(p.State), shard: sh, proven: true}, sh.pod.proxy
	requests := map[*tunnel.Stream]*handover.Conn{}
	var err error
	l.tunnel, err = sh.Import(unpackTunnel(p.Tunnel), sh.tunnelConfig(&l.linkState), l, func(i int, s *tunnel.Stream) tunnel.Observer {
		if p.Conns[i].Setup != nil {
			requests[s] = &p.Conns[i]
			return nil
		}
		return resume(&p.Conns[i], s)
	})
	if err != nil {
		for _, c := range p.Conns {
			if c.Setup != nil && c.Setup.FD != noSocket {
				unix.Close(c.Setup.FD)
			}
		}
		proxy.log.Error("cannot resume a tunnel, so its connections are reset", "pod", sh.pod.String(), "error", err)
		return
	}
	sh.addLink(l)
	if l.tunnel.Usable() {
		sh.pool.Add(l.Key, l.tunnel)
	}
	for s, state := range requests {
		sh.resumeSetup(state, l, s)
	}
	pooled := !l.Server && !l.Inner
	l.recheck(pooled && proxy.store.Snapshot().Workload(l.Key.Workload) == nil)
	if !sh.stopped {
		l.tunnel.Unpark()
	}
	if sh.draining {
		l.tunnel.Drain()
	}
}
