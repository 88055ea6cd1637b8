package ztunnelapi

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

func TestSnapshotBringsAProxyInStep(t *testing.T) {
	path, netns := socketPath(t), newNetns(t)
	s := NewServer(ServerConfig{Path: path, Timeout: patience})
	if err := s.Add(t.Context(), workload("added"), netns); !errors.Is(err, ErrNoProxy) {
		t.Fatalf("Add with no proxy: %v", err)
	}
	s.Keep("added")
	s.Keep("kept")
	s.Keep("kept-but-never-served")
	expect.NoError(t, s.Delete(t.Context(), "unknown"))
	background(t, s.Run)

	h := newTable()
	h.pods["kept"], h.pods["dead"] = nil, nil
	p := startProxy(t, path, h)
	if got := p.uids(); !slices.Equal(got, []string{"added", "kept"}) || !p.serves("added", netns) {
		t.Fatalf("the proxy serves %v", got)
	}
	expect.NoError(t, s.Served("added"))
	expect.Eventually(t, "the server sees the snapshot acknowledged", s.Synced)

	expect.NoError(t, s.Delete(t.Context(), "kept"))
	expect.NoError(t, s.Delete(t.Context(), "added"))
	if got := p.uids(); len(got) != 0 {
		t.Fatalf("the proxy still serves %v", got)
	}
	expect.Eventually(t, "the namespace is released", func() bool { return copiesOf(t, netns) == 0 })
}

func TestNewestLiveProxyGetsEachPod(t *testing.T) {
	for _, order := range []string{"abc", "acb", "bac", "bca", "cab", "cba"} {
		t.Run(order, func(t *testing.T) {
			s, path := startServer(t)
			netns := newNetns(t)
			proxies, live := map[rune]testProxy{}, []rune{}
			var all []string
			addPod := func() {
				t.Helper()
				uid := fmt.Sprint(len(all))
				all = append(all, uid)
				expect.NoError(t, s.Add(t.Context(), workload(uid), netns))
				newest := proxies[live[len(live)-1]]
				if !newest.has(uid) {
					t.Fatalf("the newest of %q lacks pod %s", string(live), uid)
				}
				for _, older := range live[:len(live)-1] {
					if proxies[older].has(uid) {
						t.Fatalf("the older proxy %c got pod %s", older, uid)
					}
				}
				expect.Eventually(t, "the newest has every pod", func() bool { return slices.Equal(newest.uids(), all) })
			}
			for _, name := range "abc" {
				proxies[name], live = startProxy(t, path, newTable()), append(live, name)
				addPod()
			}
			for _, name := range order[:2] {
				// The add races with the server's noticing that the proxy has gone.
				proxies[name].stop()
				live = slices.DeleteFunc(live, func(r rune) bool { return r == name })
				addPod()
			}
			proxies['d'], live = startProxy(t, path, newTable()), append(live, 'd')
			addPod()
		})
	}
}

func TestDeletionsReachEveryProxy(t *testing.T) {
	s, path := startServer(t)
	old := startProxy(t, path, newTable())
	expect.NoError(t, s.Add(t.Context(), workload("deleted"), newNetns(t)))
	first, second := newNetns(t), newNetns(t)
	expect.NoError(t, s.Add(t.Context(), workload("recreated"), first))
	fresh := startProxy(t, path, newTable())

	expect.NoError(t, s.Delete(t.Context(), "deleted"))
	if old.has("deleted") || fresh.has("deleted") {
		t.Fatal("a proxy kept the deleted pod")
	}
	expect.NoError(t, s.Add(t.Context(), workload("recreated"), second))
	if !fresh.serves("recreated", second) {
		t.Fatal("the newest proxy lacks the new netns")
	}
	expect.Eventually(t, "the old netns is released", func() bool { return !old.has("recreated") && copiesOf(t, first) == 0 })
}

func TestSurvivorCatchesUpUnasked(t *testing.T) {
	path := socketPath(t)
	var s *Server
	var servedAtChange atomic.Bool
	s = NewServer(ServerConfig{Path: path, Timeout: patience, OnChange: func() {
		if s.Proxies() == 1 && s.Served("a") == nil {
			servedAtChange.Store(true)
		}
	}})
	background(t, s.Run)
	old, fresh := startProxy(t, path, newTable()), startProxy(t, path, newTable())
	expect.NoError(t, s.Add(t.Context(), workload("a"), newNetns(t)))
	fresh.stop()
	expect.Eventually(t, "the survivor has the pod and the agent is told", func() bool { return old.has("a") && servedAtChange.Load() })
}

func TestSnapshotsCompleteWhilePodsAreDeleted(t *testing.T) {
	s, path := startServer(t)
	netns, h := newNetns(t), newTable()
	_ = s.Add(t.Context(), workload("steady"), netns)
	abandoned, cancel := context.WithCancel(t.Context())
	cancel()
	for round := range 200 {
		var uids []string
		for i := range 6 {
			uids = append(uids, fmt.Sprint(round, "-", i))
			if i%3 == 0 {
				s.Keep(uids[i])
			} else {
				_ = s.Add(abandoned, workload(uids[i]), netns)
			}
		}
		expect.NoError(t, s.Delete(t.Context(), uids[1]))
		var deleting sync.WaitGroup
		for _, uid := range uids {
			deleting.Go(func() {
				if err := s.Delete(t.Context(), uid); err != nil {
					t.Error(err)
				}
			})
		}
		p := startProxy(t, path, h)
		deleting.Wait()
		expect.NoError(t, p.Ready())
		if got := p.uids(); !slices.Equal(got, []string{"steady"}) || h.snapshots[round][uids[1]] {
			t.Fatalf("round %d: the proxy serves %v after the snapshot %v", round, got, h.snapshots[round])
		}
		p.stop()
	}
	expect.Eventually(t, "only the table holds the namespace", func() bool { return copiesOf(t, netns) == 1 })
}

func TestPodThatDiesDuringTheSnapshotIsLeftOut(t *testing.T) {
	s, path := startServer(t)
	for _, uid := range []string{"a", "b"} {
		_ = s.Add(t.Context(), workload(uid), newNetns(t))
	}
	p := dialRaw(t, path)
	p.hello()
	p.expect(addRequest(workload("a")))
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	_ = s.Delete(impatient, "a")
	expect.NoError(t, s.Delete(t.Context(), "b"))
	s.Keep("early")
	p.ack()
	for _, want := range []*zdspb.Request{deleteRequest("a"), keepRequest("early"), snapshotEndRequest()} {
		p.expect(want)
		p.ack()
	}

	// A keep now would make ztunnel exit.
	s.Keep("late")
	_ = s.Add(impatient, workload("c"), newNetns(t))
	p.expect(addRequest(workload("c")))
}

func TestLateAcknowledgementIsNeverCredited(t *testing.T) {
	s := NewServer(ServerConfig{Timeout: time.Second})
	ours, theirs := packetPair(t)
	// These are queued first, so that only the add can miss the short timeout.
	p := newRawPeer(t, ours)
	p.hello()
	p.ack()
	background(t, func(ctx context.Context) error {
		s.serve(ctx, theirs)
		return nil
	})
	p.expect(snapshotEndRequest())

	netns, results := newNetns(t), make(chan error, 2)
	go func() { results <- s.Add(t.Context(), workload("slow"), netns) }()
	p.expect(addRequest(workload("slow")))
	go func() { results <- s.Add(t.Context(), workload("queued"), netns) }()
	p.expectClosed()
	for range 2 {
		if err := <-results; !errors.Is(err, ErrNoProxy) {
			t.Errorf("Add returned %v", err)
		}
	}
}

func TestAddMovesToTheOlderProxyWhenTheNewestFails(t *testing.T) {
	s, path := startServer(t)
	old := startProxy(t, path, newTable())
	p := dialRaw(t, path)
	p.hello()
	p.expect(snapshotEndRequest())
	p.ack()
	netns, result := newNetns(t), make(chan error)
	go func() { result <- s.Add(t.Context(), workload("a"), netns) }()
	p.expect(addRequest(workload("a")))
	p.conn.Close()
	expect.NoError(t, <-result)
	if !old.has("a") {
		t.Fatal("the older proxy lacks the pod")
	}
}

func TestPeerCountsOnlyAfterAValidHello(t *testing.T) {
	s, path := startServer(t)
	good := startProxy(t, path, newTable())
	dialRaw(t, path)
	for _, hello := range []string{"\xff\xff", "\x08\x00", "\x0a\x00"} {
		p := dialRaw(t, path)
		_, err := p.conn.Write([]byte(hello))
		expect.NoError(t, err)
		p.expectClosed()
	}
	expect.NoError(t, s.Add(t.Context(), workload("a"), newNetns(t)))
	if !good.has("a") || s.Proxies() != 1 {
		t.Fatalf("%d proxies, and the real one serves %v", s.Proxies(), good.uids())
	}
}

func TestUnsolicitedPacketDropsTheProxy(t *testing.T) {
	s, path := startServer(t)
	p := dialRaw(t, path)
	p.hello()
	p.expect(snapshotEndRequest())
	p.ack()
	p.ack()
	p.expectClosed()
	if s.Proxies() != 0 {
		t.Fatal("the proxy still counts")
	}
}

func TestUnsendablePodIsRefusedAndSpoilsNoSnapshot(t *testing.T) {
	s, path := startServer(t)
	for _, w := range []Workload{{}, {UID: "a", Name: strings.Repeat("x", 2000)}, {UID: "a", Name: "\xff"}} {
		if err := s.Add(t.Context(), w, newNetns(t)); err == nil || errors.Is(err, ErrNoProxy) {
			t.Errorf("Add(%.40v) returned %v", w, err)
		}
	}
	s.Keep(strings.Repeat("x", 2000))
	expect.NoError(t, startProxy(t, path, newTable()).Ready())
}

func TestStoppedServerIsUnhealthyAndHoldsNothing(t *testing.T) {
	path, netns := socketPath(t), newNetns(t)
	s := NewServer(ServerConfig{Path: path, Timeout: patience})
	stop := background(t, s.Run)
	startProxy(t, path, newTable())
	expect.NoError(t, s.WaitForProxy(t.Context()))
	expect.NoError(t, s.Add(t.Context(), workload("a"), netns))
	expect.NoError(t, s.Healthy())
	stop()
	if s.Healthy() == nil || s.WaitForProxy(t.Context()) == nil || copiesOf(t, netns) != 0 {
		t.Fatalf("health %v, %d descriptors held", s.Healthy(), copiesOf(t, netns))
	}
}
