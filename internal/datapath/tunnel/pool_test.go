package tunnel

import (
	"errors"
	"testing"

	"golang.org/x/net/http2"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// congest has a stream of a client wait for the tunnel's window.
func (r *rig) congest() {
	fd, app := localPair(r.t)
	r.w.Call(func() {
		r.tunnel.SendWindow = 0
		r.streams = append(r.streams, r.tunnel.Open(Request{Authority: "app:80"}, func(s *Stream, _ Response, _ error) { s.Attach(fd, silent{}) }))
	})
	_, err := app.Write([]byte("waiting"))
	expect.NoError(r.t, errors.Join(err, r.WriteSettings(),
		r.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndHeaders: true, BlockFragment: block(":status", "200")})))
	r.awaitCongested(true)
}

func (r *rig) awaitCongested(want bool) {
	expect.Eventually(r.t, "congestion to begin or end", func() (done bool) {
		r.w.Call(func() { done = r.tunnel.congested() == want })
		return done
	})
}

func TestAPoolOpensAnotherTunnelBesideACongestedOne(t *testing.T) {
	r := newRig(t, true, nil)
	fresh := &Tunnel{Session: Session{PeerStreams: 1}, w: r.w, config: r.config, client: true}
	var dials int
	var refusal error
	pool := Pool[string]{Dial: func(_ string, done func(*Tunnel, error)) { dials++; done(fresh, refusal) }}
	pool.Add("peer", r.tunnel)
	check := func(when string, want *Tunnel, wantDials int) {
		t.Helper()
		var got *Tunnel
		var err error
		r.w.Call(func() { pool.Get("peer", func(t *Tunnel, e error) { got, err = t, e }) })
		if got != want || err != nil || dials != wantDials {
			t.Errorf("%s: the right tunnel: %t, %v, after %d dials", when, got == want, err, dials)
		}
	}
	check("at first", r.tunnel, 0)
	r.congest()
	refusal = errors.New("refused")
	check("when no other can be made", r.tunnel, 1)
	refusal = nil
	check("when another can", fresh, 2)
	check("when there is another", fresh, 2)

	expect.NoError(t, r.WriteWindowUpdate(0, 100))
	r.awaitCongested(false)
	check("when the congestion is over", r.tunnel, 2)
}

func TestAPoolStopsAtAFewCongestedTunnels(t *testing.T) {
	r := newRig(t, true, nil)
	r.congest()
	pool := Pool[string]{Dial: func(string, func(*Tunnel, error)) { t.Error("another was dialled") }}
	for range maxCongested {
		pool.Add("peer", r.tunnel)
	}
	var got *Tunnel
	r.w.Call(func() { pool.Get("peer", func(t *Tunnel, _ error) { got = t }) })
	if got != r.tunnel {
		t.Error("no tunnel was given")
	}
}

func TestAPoolDoesNotWaitLongForABetterTunnel(t *testing.T) {
	r := newRig(t, true, nil)
	r.congest()
	var dials int
	pool := Pool[string]{Dial: func(string, func(*Tunnel, error)) { dials++ }}
	pool.Add("peer", r.tunnel)
	got := make(chan *Tunnel, 1)
	for range 2 {
		r.w.Call(func() { pool.Get("peer", func(t *Tunnel, _ error) { got <- t }) })
		expect.Eventually(t, "a tunnel, though the dial never ends", func() bool { return len(got) == 1 })
		expect.Equal(t, "it is the congested one", <-got == r.tunnel, true)
	}
	expect.Equal(t, "dials", dials, 1)
}
