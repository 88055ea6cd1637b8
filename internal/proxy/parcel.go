package proxy

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

// Each pack function here turns live state into the handover format, and its
// unpack function turns it back.

// checkParcel reports whether the data path can resume what the parcel holds.
func checkParcel(p *handover.Parcel) (err error) {
	if p.Link != nil {
		state := unpackTunnel(p.Link.Tunnel)
		err = state.Check()
		for i, c := range p.Link.Conns {
			err = errors.Join(err, checkPair(state.Streams[i], c))
		}
	}
	for _, s := range p.Streams {
		state := unpackStream(s.Stream)
		err = errors.Join(err, state.Check(), checkPair(state, s.Conn))
	}
	for _, c := range p.Conns() {
		if c.Joint != nil && (c.Path.Inbound || !c.Joint.Path.Inbound || c.Setup != nil && c.Setup.Server == nil) {
			err = errors.Join(err, errors.New("the parcel joins what is not a client and its server"))
		}
	}
	return err
}

func checkPair(s tunnel.StreamState, c handover.Conn) error {
	routed := c.Setup != nil && c.Setup.Route != nil && c.Setup.Server == nil
	if (s.Flow.Asked() || s.Flow.Answered()) != routed || c.Setup != nil && !routed {
		return errors.New("the parcel has requests and routes that do not pair up")
	}
	return nil
}

func packLinkState(s linkState) handover.LinkState {
	return handover.LinkState{
		Expires: s.Expires, Local: s.Local, Remote: s.Remote, Key: handover.PoolKey(s.Key),
		Inner: s.Inner, Server: s.Server, Transparent: s.Transparent,
		Peer: packPeer(s.Peer),
	}
}

func packPeer(p identity.Peer) handover.Identity {
	return handover.Identity{ID: p.ID, Serials: each(p.Serials, func(n pki.Serial) uint64 { return uint64(n) })}
}

func unpackPeer(p handover.Identity) identity.Peer {
	return identity.Peer{ID: p.ID, Serials: each(p.Serials, func(n uint64) pki.Serial { return pki.Serial(n) })}
}

func unpackLinkState(s handover.LinkState) linkState {
	return linkState{
		Expires: s.Expires, Local: s.Local, Remote: s.Remote, Key: poolKey(s.Key),
		Inner: s.Inner, Server: s.Server, Transparent: s.Transparent,
		Peer: unpackPeer(s.Peer),
	}
}

func packTunnel(t tunnel.State) handover.Tunnel {
	s, tls := t.Session, t.TLS
	return handover.Tunnel{
		Session: handover.Session{
			Input: handover.Input(s.Input), LastStream: s.LastStream, PeerStreams: s.PeerStreams, Resets: s.Resets,
			SendWindow: s.SendWindow, RecvWindow: s.RecvWindow, OurWindow: s.OurWindow, PeerWindow: s.PeerWindow, MaxFrameSize: s.MaxFrameSize,
			SettingsSeen: s.SettingsSeen, SettingsAcked: s.SettingsAcked, Draining: s.Draining, GoneAway: s.GoneAway,
		},
		TLS: handover.TLS{
			Suite: tls.Suite, Read: handover.Keys(tls.Read), Write: handover.Keys(tls.Write),
			Message: tls.Message, Client: tls.Client, UpdateOwed: tls.UpdateOwed,
		},
		Socket: packSocket(t.Socket), Unread: t.Unread, Streams: each(t.Streams, packStream),
	}
}

func unpackTunnel(t handover.Tunnel) tunnel.State {
	s, tls := t.Session, t.TLS
	return tunnel.State{
		Session: tunnel.Session{
			Input: tunnel.Input(s.Input), LastStream: s.LastStream, PeerStreams: s.PeerStreams, Resets: s.Resets,
			SendWindow: s.SendWindow, RecvWindow: s.RecvWindow, OurWindow: s.OurWindow, PeerWindow: s.PeerWindow, MaxFrameSize: s.MaxFrameSize,
			SettingsSeen: s.SettingsSeen, SettingsAcked: s.SettingsAcked, Draining: s.Draining, GoneAway: s.GoneAway,
		},
		TLS: tlsrecord.State{
			Suite: tls.Suite, Read: tlsrecord.Keys(tls.Read), Write: tlsrecord.Keys(tls.Write),
			Message: tls.Message, Client: tls.Client, UpdateOwed: tls.UpdateOwed,
		},
		Socket: unpackSocket(t.Socket), Unread: t.Unread, Streams: each(t.Streams, unpackStream),
	}
}

func packStream(s tunnel.StreamState) handover.Stream {
	f := s.Flow
	flow := handover.Flow{ID: f.ID, SendWindow: f.SendWindow, RecvWindow: f.RecvWindow, Window: f.Window, Phase: uint8(f.Phase)}
	if r := f.Parked; r != nil {
		flow.Parked = &handover.Request{Authority: r.Authority, Fields: each(r.Fields, func(f tunnel.Field) handover.Field { return handover.Field(f) })}
	}
	return handover.Stream{Flow: flow, Socket: packSocket(s.Socket)}
}

func unpackStream(s handover.Stream) tunnel.StreamState {
	f := s.Flow
	flow := tunnel.Flow{ID: f.ID, SendWindow: f.SendWindow, RecvWindow: f.RecvWindow, Window: f.Window, Phase: tunnel.Phase(f.Phase)}
	if r := f.Parked; r != nil {
		flow.Parked = &tunnel.Request{Authority: r.Authority, Fields: each(r.Fields, func(f handover.Field) tunnel.Field { return tunnel.Field(f) })}
	}
	return tunnel.StreamState{Flow: flow, Socket: unpackSocket(s.Socket)}
}

func packSocket(s tunnel.SocketState) handover.Socket {
	return handover.Socket{FD: s.FD, Ends: handover.Ends(s.Ends), Queued: s.Queued}
}

func unpackSocket(s handover.Socket) tunnel.SocketState {
	return tunnel.SocketState{FD: s.FD, Ends: tunnel.Ends(s.Ends), Queued: s.Queued}
}

func packPath(p path) handover.Path {
	return handover.Path{
		Source: p.Source, Destination: p.Destination, Actual: p.Actual,
		Identity: p.Identity, Host: p.Host, Inbound: p.Inbound, Outside: p.Outside, Protocol: uint8(p.Protocol),
	}
}

func unpackPath(p handover.Path) path {
	return path{
		Source: p.Source, Destination: p.Destination, Actual: p.Actual,
		Identity: p.Identity, Host: p.Host, Inbound: p.Inbound, Outside: p.Outside, Protocol: mesh.Protocol(p.Protocol),
	}
}

func packRecord(r telemetry.Saved) *handover.Record {
	return &handover.Record{Start: r.Start, RequestBytes: r.RequestBytes, ResponseBytes: r.ResponseBytes, Facts: handover.Facts{
		Labels: packLabels(r.Labels), SourceAddr: r.SourceAddr, DestinationAddr: r.DestinationAddr,
		Authority: r.Authority, SourcePod: r.SourcePod, DestinationPod: r.DestinationPod,
	}}
}

func unpackRecord(r *handover.Record) telemetry.Saved {
	f := r.Facts
	return telemetry.Saved{Start: r.Start, RequestBytes: r.RequestBytes, ResponseBytes: r.ResponseBytes, Facts: telemetry.Facts{
		Labels: unpackLabels(f.Labels), SourceAddr: f.SourceAddr, DestinationAddr: f.DestinationAddr,
		Authority: f.Authority, SourcePod: f.SourcePod, DestinationPod: f.DestinationPod,
	}}
}

func packTotals(t telemetry.Totals) handover.Totals {
	return handover.Totals{Labels: packLabels(t.Labels), RequestBytes: t.RequestBytes, ResponseBytes: t.ResponseBytes, Closed: t.Closed}
}

func unpackTotals(t handover.Totals) telemetry.Totals {
	return telemetry.Totals{Labels: unpackLabels(t.Labels), RequestBytes: t.RequestBytes, ResponseBytes: t.ResponseBytes, Closed: t.Closed}
}

func packLabels(l telemetry.Labels) handover.Labels {
	return handover.Labels{
		Inbound: l.Inbound, MutualTLS: l.MutualTLS,
		Source: handover.Peer(l.Source), Destination: handover.Peer(l.Destination), Service: handover.Service(l.Service),
	}
}

func unpackLabels(l handover.Labels) telemetry.Labels {
	return telemetry.Labels{
		Inbound: l.Inbound, MutualTLS: l.MutualTLS,
		Source: telemetry.Peer(l.Source), Destination: telemetry.Peer(l.Destination), Service: telemetry.Service(l.Service),
	}
}

func packLookups(all map[netip.Addr][]mesh.Name) (lookups []handover.Lookup) {
	for ip, names := range all {
		for _, name := range slices.Backward(names) {
			lookups = append(lookups, handover.Lookup{Address: ip, Host: name.Host, Trusted: name.Trusted})
		}
	}
	return lookups
}

func packFlow(f flow.Flow) handover.Traffic {
	return handover.Traffic{Key: packFlowKey(f.Key), Connections: f.Connections, BytesUp: f.BytesUp, BytesDown: f.BytesDown, First: f.First, Last: f.Last}
}

func unpackFlow(f handover.Traffic) flow.Flow {
	return flow.Flow{Key: unpackFlowKey(f.Key), Counts: flow.Counts{Connections: f.Connections, BytesUp: f.BytesUp, BytesDown: f.BytesDown, First: f.First, Last: f.Last}}
}

func packFlowKey(k flow.Key) handover.TrafficKey {
	outcome := func(o flow.Outcome) handover.Outcome {
		return handover.Outcome{Verdict: string(o.Verdict), Policy: o.Policy, Reason: o.Reason}
	}
	return handover.TrafficKey{
		Source: handover.End(k.Source), Destination: handover.End(k.Destination), Port: k.Port, Service: k.Service, Name: k.Name, Unverified: k.Unverified,
		Inbound: k.Inbound, Outside: k.Outside, MutualTLS: k.MutualTLS, Old: k.Old, Outcome: outcome(k.Outcome), DryRun: outcome(k.DryRun),
	}
}

func unpackFlowKey(k handover.TrafficKey) flow.Key {
	outcome := func(o handover.Outcome) flow.Outcome {
		return flow.Outcome{Verdict: flow.Verdict(o.Verdict), Policy: o.Policy, Reason: o.Reason}
	}
	return flow.Key{
		Source: flow.End(k.Source), Destination: flow.End(k.Destination), Port: k.Port, Service: k.Service, Name: k.Name, Unverified: k.Unverified,
		Inbound: k.Inbound, Outside: k.Outside, MutualTLS: k.MutualTLS, Old: k.Old, Outcome: outcome(k.Outcome), DryRun: outcome(k.DryRun),
	}
}

func each[From, To any](from []From, convert func(From) To) (to []To) {
	for _, item := range from {
		to = append(to, convert(item))
	}
	return to
}
