package flows

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func end(namespace string, n int) flow.End {
	return flow.End{
		Namespace: namespace, Workload: "checkout-api", Pod: fmt.Sprintf("checkout-api-7d9c6b5f4d-%05d", n),
		Identity: "spiffe://cluster.local/ns/" + namespace + "/sa/checkout-api", Address: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}),
	}
}

func inbound(namespace string, client, server int, verdict flow.Verdict) *flow.Key {
	return &flow.Key{Inbound: true, Source: end("clients", client), Destination: end(namespace, server), Port: 80, MutualTLS: true, Outcome: flow.Outcome{Verdict: verdict}}
}

func read(t *testing.T, table *Table, namespace string, within time.Duration) (out flow.Table) {
	var text bytes.Buffer
	expect.NoError(t, table.WriteJSON(&text, namespace, within))
	expect.NoError(t, json.Unmarshal(text.Bytes(), &out))
	return out
}

func TestAFloodPushesOutOnlyItsOwnKind(t *testing.T) {
	table := NewTable(Options{Limit: 100, Retention: time.Hour})
	open := table.Open(inbound("busy", 0, 0, flow.Allow))
	for client := range 10 {
		table.Count(inbound("shop", client, 0, flow.Allow))
	}
	for client := range 1000 {
		table.Count(inbound("shop", client, 0, flow.Deny))
		table.Count(inbound("busy", client, 1, flow.Allow))
	}
	all := read(t, table, "", 0)
	expect.Equal(t, "the flows", len(all.Flows), 100)
	kept := slices.DeleteFunc(all.Flows, func(f flow.Flow) bool {
		return f.Open == 0 && (f.Destination.Namespace != "shop" || f.Verdict != flow.Allow)
	})
	expect.Equal(t, "the shop's clients and the open flow", len(kept), 11)
	expect.Equal(t, "those that it says it has forgotten", all.Coverage[0].Forgotten+all.Coverage[1].Forgotten, 2011-100)
	table.Close(open)
}

func TestAFlowOutlivesItsLastConnectionByTheRetention(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(Options{Limit: 10000, Retention: 24 * time.Hour})
		go table.Run(t.Context()) //nolint:errcheck // It returns nil.
		open := table.Open(inbound("shop", 0, 0, flow.Allow))
		for client := range 3000 {
			table.Count(inbound("other", client, 0, flow.Allow))
		}
		time.Sleep(23 * time.Hour)
		expect.Equal(t, "the flows within a day", table.Len(), 3001)
		expect.Equal(t, "those of the last hour", len(read(t, table, "", time.Hour).Flows), 1)
		expect.Equal(t, "those of one namespace", len(read(t, table, "other", 0).Flows), 3000)
		time.Sleep(2 * time.Hour)
		expect.Equal(t, "the flows after it", table.Len(), 1)
		table.Close(open)
		time.Sleep(25 * time.Hour)
		expect.Equal(t, "what is left", table.Len()+len(table.Coverage()), 0)
	})
}

func TestASuccessorCountsEachConnectionOnce(t *testing.T) {
	options, k := Options{Limit: 10, Retention: time.Hour}, inbound("shop", 1, 2, flow.Allow)
	old, next := NewTable(options), NewTable(options)
	old.Count(k)
	old.Open(k).AddBytes(3, 4)
	next.Count(k)
	next.Resume(k).AddBytes(10, 20)
	next.Inherit(old.Coverage(), slices.Collect(old.All()))
	got, before := read(t, next, "", 0), read(t, old, "", 0)
	expect.Equal(t, "the flow", got.Flows[0].Key, *k)
	expect.Equal(t, "its counts", got.Flows[0].Counts,
		flow.Counts{Connections: 3, Open: 1, BytesUp: 13, BytesDown: 24, First: before.Flows[0].First, Last: got.Flows[0].Last})
	expect.Equal(t, "the start of the record", got.Coverage[0].Since, before.Coverage[0].Since)
}

func TestListedConnectionsCountOnceUnderAnyOutcome(t *testing.T) {
	table, first := NewTable(Options{Limit: 10, Retention: time.Hour}), *inbound("shop", 1, 2, flow.Allow)
	second := first
	second.Policy = "shop/clients"
	var listed []*Entry
	for i, step := range []struct {
		key         flow.Key
		open, total int
	}{{first, 2, 2}, {first, 2, 2}, {second, 2, 2}, {second, 3, 3}, {first, 3, 3}, {first, 1, 3}} {
		listed = table.Replace(listed, map[flow.Key]int{step.key: step.open})
		var sum flow.Counts
		for f := range table.All() {
			sum.Add(f.Counts)
		}
		expect.Equal(t, fmt.Sprint("open and all, at step ", i), [2]int{int(sum.Open), int(sum.Connections)}, [2]int{step.open, step.total})
	}
}

func TestLoopsShareATable(t *testing.T) {
	table := NewTable(Options{Limit: 50, Retention: time.Hour})
	var loops sync.WaitGroup
	for range 4 {
		loops.Go(func() {
			for n := range 1000 {
				e := table.Open(inbound("shop", n%10, 0, flow.Allow))
				e.AddBytes(1, 0)
				table.Count(inbound("shop", n, 0, flow.Deny))
				table.Close(e)
			}
		})
	}
	read(t, table, "", 0)
	loops.Wait()
	var sum flow.Counts
	for f := range table.All() {
		if f.Verdict == flow.Allow {
			sum.Add(f.Counts)
		}
	}
	expect.Equal(t, "the connections, the bytes and those open", [3]uint64{sum.Connections, sum.BytesUp, uint64(sum.Open)}, [3]uint64{4000, 4000, 0})
}

// The manual states the bound.
func TestAFullTableStaysWithinItsMemory(t *testing.T) {
	const limit, perFlow = 100_000, 400
	live := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	before, table := live(), NewTable(Options{Limit: limit, Retention: time.Hour})
	for n := range limit + limit/2 {
		table.Count(inbound("shop", n/100, n%100, flow.Allow))
	}
	if used := live() - before; table.Len() != limit || used > limit*perFlow {
		t.Errorf("%d flows take %d bytes", table.Len(), used)
	}
}
