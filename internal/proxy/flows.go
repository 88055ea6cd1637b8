package proxy

import (
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

// maxReason bounds text that a peer may have had a hand in.
const maxReason = 160

func endOf(w *mesh.Workload, ip netip.Addr) flow.End {
	if w == nil {
		return flow.End{Address: ip}
	}
	return flow.End{Namespace: w.Namespace, Workload: w.WorkloadName, Pod: w.Name(), Identity: w.Identity, Address: ip}
}

// flowOf names a connection by its addresses. What became of it is left to the caller.
func (pod *pod) flowOf(p *path) flow.Key {
	snapshot, network := pod.proxy.store.Snapshot(), pod.proxy.config.Network
	from, to := p.Source.Addr(), p.Destination.Addr()
	k := flow.Key{Inbound: p.Inbound, Port: p.Destination.Port(), MutualTLS: p.Protocol != mesh.TCP, Outside: p.Outside}
	own := flow.End{Namespace: pod.Namespace, Workload: pod.Name, Pod: pod.Name}
	if w := pod.workload(snapshot); w != nil {
		own, network = endOf(w, netip.Addr{}), w.Network
	}
	if p.Inbound {
		k.Source, k.Destination = endOf(snapshot.WorkloadAt(network, from), from), own
		if p.Identity != "" && p.Identity != k.Source.Identity {
			k.Source = flow.End{Namespace: mesh.AccountOf(p.Identity).Namespace, Identity: p.Identity}
		}
	} else {
		svc, w := snapshot.Lookup(network, to, pod.Namespace)
		if p.Outside {
			k.Name, w = p.Host, nil
			k.Unverified = slices.Contains(pod.lookups.At(to), mesh.Name{Host: p.Host})
		}
		k.Source, k.Destination, k.Service = own, endOf(w, to), hostnameOf(svc)
	}
	k.Source.Address, k.Destination.Address = from, to
	return k
}

func hostnameOf(svc *mesh.Service) string {
	if svc == nil {
		return ""
	}
	return svc.Hostname
}

func (in *inbound) flowKey() flow.Key {
	k := in.shard.pod.flowOf(&in.path)
	k.Service = hostnameOf(in.arrival.Service)
	k.Outcome, k.DryRun = outcomes(in.verdict)
	return k
}

func (o *outbound) flowKey() flow.Key {
	k, r := o.shard.pod.flowOf(&o.path), &o.route
	if r.Service != nil {
		k.Service = r.Service.Hostname
	} else if o.egress.Entry != nil {
		k.Service = o.egress.Entry.Hostname
	}
	switch {
	case o.Outside || r.Workload == nil:
	case r.Protocol == mesh.DoubleHBONE:
		k.Destination = endOf(r.Remote, o.Destination.Addr())
	case r.Waypoint:
		k.Destination, k.Port = endOf(r.Workload, r.NextHop.Addr()), r.NextHop.Port()
	default:
		k.Destination, k.Port = endOf(r.Workload, r.NextHop.Addr()), r.TargetPort
	}
	k.Outcome, k.DryRun = outcomes(o.egress.Verdict)
	return k
}

func outcomes(v mesh.Verdict) (enforced, dryRun flow.Outcome) {
	if v.HasDryRun {
		dryRun = outcomeOf(v.DryRun)
	}
	return outcomeOf(v.Decision), dryRun
}

func outcomeOf(d mesh.Decision) flow.Outcome {
	if d.Allowed {
		return flow.Outcome{Verdict: flow.Allow, Policy: d.Policy}
	}
	return flow.Outcome{Verdict: flow.Deny, Policy: d.Policy, Reason: d.String()}
}

// countFailure counts a connection that err has ended, or kept from its server.
func (p *Proxy) countFailure(k flow.Key, err error) {
	status, _ := errors.AsType[*statusError](err)
	denial, _ := errors.AsType[*mesh.Denial](err)
	switch {
	case denial != nil:
		k.Outcome = outcomeOf(denial.Decision)
	case status != nil && status.status == http.StatusUnauthorized:
		k.Outcome, k.DryRun = flow.Outcome{Verdict: flow.Deny, Reason: "the server's policy denies it"}, flow.Outcome{}
	default:
		// The outer errors have ports, which would make a flow of each connection.
		for inner := errors.Unwrap(err); inner != nil; inner = errors.Unwrap(err) {
			err = inner
		}
		reason := err.Error()
		k.Outcome, k.DryRun = flow.Outcome{Verdict: flow.Failed, Reason: strings.ToValidUTF8(reason[:min(len(reason), maxReason)], "")}, flow.Outcome{}
	}
	p.flows.Count(&k)
}

// turnAway records a connection that is refused before anything has been set up for it.
func (pod *pod) turnAway(p path, err error) {
	pod.proxy.countFailure(pod.flowOf(&p), err)
	pod.logRefusal(&p, err)
}

// logRefusal is for a connection with no route or target, which is known only by its addresses.
func (pod *pod) logRefusal(p *path, err error) {
	snapshot := pod.proxy.store.Snapshot()
	own, network := pod.workload(snapshot), pod.proxy.config.Network
	if own != nil {
		network = own.Network
	}
	var facts telemetry.Facts
	if p.Inbound {
		arrival := telemetry.Arrival{From: p.Source, To: p.Destination, Source: snapshot.WorkloadAt(network, p.Source.Addr()), Destination: own, Identity: p.Identity}
		facts = arrival.Facts()
		facts.DestinationPod, facts.Destination.Namespace = pod.Name, pod.Namespace
	} else {
		route := mesh.Route{NextHop: p.Destination}
		route.Service, route.Workload = snapshot.Lookup(network, p.Destination.Addr(), pod.Namespace)
		facts = telemetry.OutboundFacts(own, p.Source, &route)
		facts.SourcePod, facts.Source.Namespace = pod.Name, pod.Namespace
	}
	pod.proxy.traffic.Failed(&facts, p.flag(err, false), err)
}
