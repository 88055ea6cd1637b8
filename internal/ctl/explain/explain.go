package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// explainer follows one connection.
type explainer struct {
	*World
	Explanation
	client *mesh.Workload // nil if the mesh does not know it
	// others are the further addresses of a name that has several, as a headless service does.
	others          []netip.Addr
	headlessService *mesh.Service
	// host is the destination's name, if it is outside the cluster and the mesh has no address for it.
	host string
}

// Explain follows a connection. Names that have no namespace are in the given one.
func (w *World) Explain(source, destination, namespace string) (*Explanation, error) {
	from, err := w.parseName(source, namespace)
	if err != nil {
		return nil, err
	}
	e := &explainer{World: w}
	if e.client, err = w.source(from); err != nil {
		return nil, err
	}
	if e.client != nil {
		// The client's resolver looks in the client's own namespace.
		namespace = e.client.Namespace
	}
	destination, e.UDP = strings.CutSuffix(destination, "/udp")
	destination, saysTCP := strings.CutSuffix(destination, "/tcp")
	to, err := w.parseName(destination, namespace)
	if err != nil {
		return nil, err
	}
	if e.Destination, err = e.destination(to, from.address); err != nil {
		return nil, err
	}
	svc, target := w.Snapshot.Lookup(w.network(), e.Destination.Addr(), namespace)
	switch tcp, other := w.protocolsOf(cmp.Or(svc, e.headlessService), target, e.Destination.Port()); {
	case e.UDP || saysTCP || !other:
	case tcp:
		e.note("this is about TCP; the port is also declared for UDP, which the mesh does not carry")
	default:
		e.UDP = true
		e.note("the port is declared only for UDP; write %s/tcp to ask about TCP", destination)
	}
	e.follow(from.address, namespace)
	for _, address := range e.others {
		other := &explainer{World: w, client: e.client, Explanation: Explanation{Destination: netip.AddrPortFrom(address, e.Destination.Port()), UDP: e.UDP, Notes: e.Notes}}
		other.follow(from.address, namespace)
		e.Paths, e.Notes = append(e.Paths, other.Paths...), other.Notes
	}
	e.Verdict = e.Paths[0].Verdict
	for i, path := range e.Paths {
		e.Paths[i].Share /= float64(1 + len(e.others))
		if path.Verdict != e.Verdict {
			e.Verdict = Depends
		}
	}
	e.doubtNode()
	if e.hasSidecar(e.client) && !e.UDP {
		e.Verdict = Depends
		e.note("the source's sidecar chooses the route and whether to use mTLS; shown is the path without it")
	}
	return &e.Explanation, nil
}

// follow finds the paths to e.Destination. The source's address may be left to it.
func (e *explainer) follow(address netip.Addr, namespace string) {
	if !address.IsValid() {
		address = addressOf(slices.Collect(e.client.Addresses()), e.Destination.Addr())
	}
	e.Source = e.peer(e.client, address)
	if e.Source.Captured && e.ExcludesOutbound(e.client, e.Destination) {
		e.Source.Captured, e.Source.Capture = false, "the pod's annotations exclude this destination"
	}
	svc, target := e.Snapshot.Lookup(e.network(), e.Destination.Addr(), namespace)
	if svc != nil {
		e.Service = svc.Hostname
		e.noteProblems(svc)
	}
	switch fault := e.faultOf(e.client, "source"); {
	case e.Destination.Addr().IsLoopback() || svc == nil && target != nil && target == e.client:
		e.Source.Captured, e.Source.Capture = false, "the connection never leaves the pod"
		e.add(1, Hop{To: e.Source, Role: "endpoint", Port: e.Destination.Port(), Decision: Decision{Verdict: Allow, Reason: "no policy applies inside a pod"}})
	case e.UDP:
		e.datagram(svc, target)
		return
	case e.Source.Captured && fault != nil:
		e.add(1, Hop{Decision: *fault})
	case e.Source.Captured:
		e.throughProxy(target)
	default:
		e.aroundProxy(svc, target)
	}
	e.checkNetwork()
}

func (e *explainer) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(e.Notes, text) {
		e.Notes = append(e.Notes, text)
	}
}

// add records a path, up to the first hop that refuses it.
func (e *explainer) add(share float64, hops ...Hop) {
	path := Path{Share: share, Verdict: Allow}
	for _, hop := range hops {
		path.Hops = append(path.Hops, hop)
		if hop.Verdict != Allow {
			path.Verdict = hop.Verdict
		}
		if hop.Verdict == Deny || hop.Verdict == Unreachable {
			break
		}
	}
	e.Paths = append(e.Paths, path)
}

func failed(reason string) Hop { return Hop{Decision: Decision{Verdict: Unreachable, Reason: reason}} }

func (e *explainer) throughProxy(addressed *mesh.Workload) {
	connection := mesh.Outbound{Source: e.client, SourceIP: e.Source.Address, Destination: e.Destination}
	if e.host != "" {
		connection.Names = []mesh.Name{{Host: e.host, Trusted: true}}
	}
	egress, first := e.judgeEgress(connection), len(e.Paths)
	if egress != nil && egress.Verdict != Allow {
		e.add(1, *egress)
		return
	}
	defer func() {
		for i := first; egress != nil && i < len(e.Paths); i++ {
			e.Paths[i].Hops = slices.Insert(e.Paths[i].Hops, 0, *egress)
		}
	}()
	for _, c := range e.Snapshot.Candidates(e.Proxy, connection) {
		switch {
		case c.Err != nil:
			e.add(c.Share, failed(c.Err.Error()))
		case c.Protocol == mesh.DoubleHBONE:
			e.add(c.Share, Hop{
				To: e.peer(c.Workload, c.NextHop.Addr()), Role: "gateway", Port: c.NextHop.Port(), MTLS: true, ClientIdentity: e.client.Identity,
				Decision: Decision{Verdict: Depends, Reason: fmt.Sprintf("the policies of network %s decide", c.Remote.Network)},
			})
		case c.Waypoint:
			e.throughWaypoint(c, addressed)
		default:
			if c.Resolve != "" {
				e.note("the proxy resolves %s by DNS", c.Resolve)
			}
			e.add(c.Share, e.arrive(e.client, e.Source.Address, c.Workload, netip.AddrPortFrom(c.NextHop.Addr(), c.TargetPort), c.Protocol == mesh.HBONE))
		}
	}
}

func (e *explainer) throughWaypoint(c mesh.Candidate, addressed *mesh.Workload) {
	waypoint := e.atWaypoint(c)
	if c.Service == nil {
		e.add(c.Share, waypoint, e.arrive(c.Workload, c.NextHop.Addr(), addressed, e.Destination, addressed.HBONE))
		return
	}
	e.spread(c.Share, c.Service, e.Destination.Port(), []Hop{waypoint}, func(endpoint *mesh.Workload, at netip.AddrPort) Hop {
		return e.arrive(c.Workload, c.NextHop.Addr(), endpoint, at, endpoint.HBONE)
	})
}

func (e *explainer) aroundProxy(svc *mesh.Service, target *mesh.Workload) {
	if svc != nil && svc.Waypoint != nil || target != nil && target.Waypoint != nil {
		e.note("a client outside the mesh does not go through the destination's waypoint")
	}
	if svc == nil && target == nil && e.throughNode() {
		return
	}
	plaintext := func(endpoint *mesh.Workload, at netip.AddrPort) Hop {
		return e.arrive(e.client, e.Source.Address, endpoint, at, false)
	}
	if svc == nil || !strings.HasSuffix(svc.Hostname, ".svc."+e.options.ClusterDomain) {
		e.add(1, plaintext(target, e.Destination))
		return
	}
	e.note("kube-proxy chooses the endpoint")
	e.spread(1, svc, e.Destination.Port(), nil, plaintext)
}

// spread adds a path to each endpoint, for a balancer that is not our proxy.
func (e *explainer) spread(share float64, svc *mesh.Service, dialled uint16, before []Hop, last func(*mesh.Workload, netip.AddrPort) Hop) {
	var hops []Hop
	_, ok := svc.Ports.Target(dialled)
	for _, serves := range []func(*mesh.Workload) bool{svc.Serves, func(w *mesh.Workload) bool { return w.StillServing }} {
		if !ok || hops != nil {
			break
		}
		for _, endpoint := range e.Snapshot.Endpoints(svc) {
			if port := svc.TargetPort(endpoint, dialled); port != 0 && serves(endpoint) {
				hops = append(hops, last(endpoint, netip.AddrPortFrom(addressOf(slices.Collect(endpoint.Addresses()), e.Destination.Addr()), port)))
			}
		}
	}
	if !ok {
		hops = []Hop{failed(fmt.Sprintf("%s:%d: %v", svc.Hostname, dialled, mesh.ErrUnknownPort))}
	} else if hops == nil {
		hops = []Hop{failed(fmt.Sprintf("%s:%d: %v", svc.Hostname, dialled, mesh.ErrNoEndpoint))}
	}
	for _, hop := range hops {
		e.add(share/float64(len(hops)), append(slices.Clip(before), hop)...)
	}
}

// arrive is the last hop, and the decision of the server's proxy.
func (e *explainer) arrive(client *mesh.Workload, from netip.Addr, server *mesh.Workload, at netip.AddrPort, tunnel bool) Hop {
	if client != nil && from.Is4() != at.Addr().Is4() {
		from = addressOf(slices.Collect(client.Addresses()), at.Addr())
	}
	hop := Hop{To: e.peer(server, at.Addr()), Role: "endpoint", Port: at.Port(), MTLS: tunnel}
	mayPass := false
	switch config := e.captureOf(server); {
	case tunnel:
		hop.ClientIdentity = client.Identity
	case !hop.To.Captured:
	case config.Ingress || excluded(config.ExcludeInboundPorts, config.ExcludeInboundCIDRs, at.Port(), from):
		hop.To.Captured, hop.To.Capture = false, "the pod's annotations exclude this connection"
	case e.isFromNodeOf(server, client, from):
		passes, certain := e.passesAsProbe(client, server, at.Port())
		if mayPass = passes && !certain; passes && certain {
			hop.To.Captured, hop.To.Capture = false, "on this port, connections from the pod's own node pass as the kubelet's probes do"
		}
	}
	switch fault := e.faultOf(server, "destination"); {
	case hop.To.Captured && fault != nil:
		hop.Decision = *fault
	case hop.To.Captured:
		target, err := e.Snapshot.AcceptPlaintext(e.Proxy, server, at)
		if tunnel {
			target, err = e.Snapshot.Accept(e.Proxy, mesh.Inbound{Workload: server, Local: netip.AddrPortFrom(at.Addr(), wellknown.HBONEPort), Authority: at.String()})
		}
		if err != nil {
			hop.Decision = Decision{Verdict: Unreachable, Reason: err.Error()}
			break
		}
		c := mesh.Connection{Source: from, Identity: hop.ClientIdentity, Destination: target.Address}
		e.authorize(e.World, &hop, server, c)
		e.doubtAddress(&hop, server, c)
		if mayPass && hop.Verdict != Allow {
			hop.Decision = Decision{Verdict: Depends, Reason: "policy denies it, but on a port of the pod's probes it passes unless the node can tell hostNetwork pods from the kubelet"}
		}
		e.noteUnsent(server)
	case tunnel || e.hasSidecar(server):
		hop.Decision = Decision{Verdict: Depends, Reason: "the destination's own sidecar or gateway decides"}
	default:
		hop.Decision = Decision{Verdict: Allow, Reason: "no proxy sees it arrive, so no policy is enforced"}
		if server != nil && !server.InEntry() {
			if policies := e.PoliciesOf(server); len(policies) > 0 {
				e.note("not enforced for %s: %s", server, strings.Join(policies, ", "))
			}
		}
	}
	return hop
}

func excluded(ports []uint16, ranges []netip.Prefix, port uint16, remote netip.Addr) bool {
	return slices.Contains(ports, port) || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(remote) })
}
