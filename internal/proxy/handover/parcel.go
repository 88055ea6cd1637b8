package handover

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"slices"
)

// Conns lists the connections in the parcel.
func (p *Parcel) Conns() []Conn {
	conns := slices.Clone(p.Setups)
	if p.Link != nil {
		conns = append(conns, p.Link.Conns...)
	}
	for _, s := range p.Streams {
		conns = append(conns, s.Conn)
	}
	for _, r := range p.Relays {
		conns = append(conns, r.Conn)
	}
	for _, c := range conns {
		if c.Joint != nil {
			conns = append(conns, c.Joint.Conn())
		}
	}
	return conns
}

// Conn returns the server's half.
func (j *Joint) Conn() Conn { return Conn{Path: j.Path, Record: j.Record, Flow: j.Flow} }

// descriptors returns the place of each descriptor, in the order that they are sent.
func (p *Parcel) descriptors() (places []*int) {
	for i := range p.Listeners {
		places = append(places, &p.Listeners[i].FD)
	}
	for i := range p.DNS {
		places = append(places, &p.DNS[i])
	}
	if p.Link != nil {
		places = append(places, &p.Link.Tunnel.Socket.FD)
		for i := range p.Link.Tunnel.Streams {
			places = append(places, &p.Link.Tunnel.Streams[i].Socket.FD)
		}
	}
	for i := range p.Streams {
		places = append(places, &p.Streams[i].Stream.Socket.FD)
	}
	for i := range p.Relays {
		places = append(places, &p.Relays[i].Relay.Local.FD, &p.Relays[i].Relay.Remote.FD)
	}
	if p.Workload != nil {
		places = append(places, &p.Workload.NetnsFD)
	}
	for _, c := range p.Conns() {
		if c.Setup != nil {
			places = append(places, &c.Setup.FD)
		}
		if c.Setup != nil && c.Setup.Server != nil {
			places = append(places, &c.Setup.Server.FD)
		}
	}
	if p.Gate != nil {
		places = append(places, &p.Gate.FD)
	}
	return slices.DeleteFunc(places, func(fd *int) bool { return *fd == NoSocket })
}

// Encode returns the parcel's bytes, and the descriptors to send with them.
func (p *Parcel) Encode() (data []byte, fds []int, err error) {
	for _, fd := range p.descriptors() {
		fds = append(fds, *fd)
	}
	var buf bytes.Buffer
	err = gob.NewEncoder(&buf).Encode(p)
	return buf.Bytes(), fds, err
}

// Decode returns a parcel that names the descriptors given, and no others.
func Decode(data []byte, fds []int) (*Parcel, error) {
	p := new(Parcel)
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(p); err != nil {
		return nil, fmt.Errorf("decoding a parcel: %w", err)
	}
	places := p.descriptors()
	if len(places) != len(fds) {
		return nil, fmt.Errorf("a parcel for %d descriptors came with %d", len(places), len(fds))
	}
	for i, place := range places {
		*place = fds[i]
	}
	return p, p.check()
}

func (p *Parcel) check() error {
	var faults []error
	require := func(ok bool, what string) {
		if !ok {
			faults = append(faults, errors.New("the parcel has "+what))
		}
	}
	require(p.Pod != "" || len(p.descriptors()) == 0, "sockets that belong to no pod")
	require(p.Shard >= 0, "a negative shard")
	require(!slices.Contains(p.DNS, NoSocket), "a DNS listener without a socket")
	for _, l := range p.Listeners {
		require(l.FD != NoSocket, "a listener without a socket")
	}
	if l := p.Link; l != nil {
		require(len(l.Conns) == len(l.Tunnel.Streams), "streams and connections that do not pair up")
		require(l.State.Server != l.Tunnel.TLS.Client, "a tunnel that is both client and server")
	}
	require(p.Workload == nil || p.Workload.NetnsFD != NoSocket, "a pod without a namespace")
	for _, c := range p.Conns() {
		require(c.Setup == nil || c.Setup.Server == nil || c.Setup.Server.FD != NoSocket, "a server without a socket")
	}
	require(p.Gate == nil || p.Gate.FD != NoSocket, "a gate without a socket")
	for _, c := range p.Setups {
		require(c.Setup != nil, "a set-up without a client")
		require(c.Setup == nil || c.Path.Inbound || (c.Setup.Server == nil) == (c.Setup.Route == nil), "a server and a route that do not pair up")
	}
	for _, r := range p.Relays {
		require(r.Relay.Local.FD != NoSocket && r.Relay.Remote.FD != NoSocket, "a relay without a socket")
	}
	return errors.Join(faults...)
}
