package proxy

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"slices"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/netns"
)

// parcel is what changes hands at once: a pod's listeners, one tunnel with its
// streams, or a few connections that need no tunnel.
//
// Its gob encoding is the format of handover.Version. Fields are matched by
// name, here and in every type below, so one may be added but none renamed.
type parcel struct {
	Pod   string // the UID
	Netns netns.ID
	Shard int

	Listeners []listenerState
	DNS       []int
	Link      *linkParcel
	Streams   []streamParcel
	Relays    []relayParcel
}

type linkParcel struct {
	State  linkState
	Tunnel tunnel.State
	Conns  []connState // one for each of Tunnel.Streams, and empty for a parked one
}

type streamParcel struct {
	Stream tunnel.StreamState
	Conn   connState
}

type relayParcel struct {
	Relay tunnel.RelayState
	Conn  connState
}

type connState struct {
	Path   path
	Record *telemetry.Saved
}

// descriptors returns the place of each descriptor, in the order that they are sent.
func (p *parcel) descriptors() (places []*int) {
	add := func(fd *int) {
		if *fd != noSocket {
			places = append(places, fd)
		}
	}
	for i := range p.Listeners {
		add(&p.Listeners[i].FD)
	}
	for i := range p.DNS {
		add(&p.DNS[i])
	}
	if p.Link != nil {
		add(&p.Link.Tunnel.Socket.FD)
		for i := range p.Link.Tunnel.Streams {
			add(&p.Link.Tunnel.Streams[i].Socket.FD)
		}
	}
	for i := range p.Streams {
		add(&p.Streams[i].Stream.Socket.FD)
	}
	for i := range p.Relays {
		add(&p.Relays[i].Relay.Local.FD)
		add(&p.Relays[i].Relay.Remote.FD)
	}
	return places
}

func (p *parcel) connections() int {
	n := len(p.Streams) + len(p.Relays)
	if p.Link != nil {
		n += len(p.Link.Conns)
	}
	return n
}

func (p *parcel) encode() (data []byte, fds []int, err error) {
	for _, fd := range p.descriptors() {
		fds = append(fds, *fd)
	}
	var buf bytes.Buffer
	err = gob.NewEncoder(&buf).Encode(p)
	return buf.Bytes(), fds, err
}

// decodeParcel returns a parcel that is safe to adopt.
func decodeParcel(data []byte, fds []int) (*parcel, error) {
	p := new(parcel)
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

func (p *parcel) check() error {
	var faults []error
	require := func(ok bool, what string) {
		if !ok {
			faults = append(faults, errors.New("the parcel has "+what))
		}
	}
	require(p.Shard >= 0, "a negative shard")
	require(!slices.Contains(p.DNS, noSocket), "a DNS listener without a socket")
	for _, l := range p.Listeners {
		require(l.FD != noSocket, "a listener without a socket")
	}
	if l := p.Link; l != nil {
		faults = append(faults, l.Tunnel.Check())
		require(len(l.Conns) == len(l.Tunnel.Streams), "streams and connections that do not pair up")
		require(l.State.Server != l.Tunnel.TLS.Client, "a tunnel that is both client and server")
	}
	for _, s := range p.Streams {
		faults = append(faults, s.Stream.Check())
	}
	for _, r := range p.Relays {
		require(r.Relay.Local.FD != noSocket && r.Relay.Remote.FD != noSocket, "a relay without a socket")
	}
	return errors.Join(faults...)
}
