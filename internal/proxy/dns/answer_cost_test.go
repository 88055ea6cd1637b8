package dns

import (
	"fmt"
	"net/netip"
	"runtime"
	"testing"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const headlessHost = "big.shop.svc.cluster.local"

// headless is one Service without a VIP. Its endpoint i has 10.1.0.0 + i and fd00:: + i.
type headless struct {
	t    *testing.T
	opts Options
}

func newHeadless(t *testing.T, endpoints int) headless {
	h := headless{t, Options{Store: mesh.NewStore(), ClusterDomain: "cluster.local", IPv6: true}}
	h.opts.Store.Update(func(tx *mesh.Tx) {
		expect.NoError(t, tx.PutService("", &workload.Service{Name: "big", Namespace: "shop", Hostname: headlessHost}))
		for i := range endpoints {
			expect.NoError(t, tx.PutWorkload("", endpoint(i)))
		}
	})
	return h
}

func endpoint(i int) *workload.Workload {
	return &workload.Workload{
		Uid: fmt.Sprint(i), Namespace: "shop", Services: map[string]*workload.PortList{"shop/" + headlessHost: {}},
		Addresses: [][]byte{{10, 1, byte(i >> 8), byte(i)}, netip.MustParseAddr(fmt.Sprintf("fd00::%x", i)).AsSlice()},
	}
}

func (h headless) answer(kind uint16, tcp bool) []byte {
	wire, _ := question(headlessHost+".", kind).Pack()
	q, _ := parseQuery(wire, tcp)
	return h.opts.answer(h.opts.Store.Snapshot(), client{namespace: "shop"}, q).reply
}

// ask returns the set of addresses in an answer, and fails for one that is there twice.
func (h headless) ask(kind uint16, tcp bool) (addresses map[string]bool, truncated bool) {
	var reply dns.Msg
	expect.NoError(h.t, reply.Unpack(h.answer(kind, tcp)))
	addresses = map[string]bool{}
	for _, record := range reply.Answer {
		addresses[dns.Field(record, 1)] = true
	}
	expect.Equal(h.t, "different addresses", len(addresses), len(reply.Answer))
	return addresses, reply.Truncated
}

func TestAnAnswerCostsByItsOwnSize(t *testing.T) {
	allocated := func(endpoints int) uint64 {
		h := newHeadless(t, endpoints)
		h.answer(dns.TypeA, false)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range 100 {
			h.answer(dns.TypeA, false)
		}
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(50), allocated(5000); many > 2*few {
		t.Errorf("answers allocate %d bytes with 50 endpoints, and %d with 5,000", few, many)
	}
}

func TestAnAnswerIsFullAndSaysWhenItLeavesSomeOut(t *testing.T) {
	for _, c := range []struct {
		endpoints, want int
		kind            uint16
		tcp             bool
	}{
		{29, 29, dns.TypeA, false}, {30, 29, dns.TypeA, false}, {500, 29, dns.TypeA, false},
		{16, 16, dns.TypeAAAA, false}, {500, 16, dns.TypeAAAA, false},
		{500, 500, dns.TypeA, true}, {4200, 4093, dns.TypeA, true},
	} {
		addresses, truncated := newHeadless(t, c.endpoints).ask(c.kind, c.tcp)
		if len(addresses) != c.want || truncated != (c.want < c.endpoints) {
			t.Errorf("%+v: %d addresses, truncated %t", c, len(addresses), truncated)
		}
	}
}

func TestShortAnswersSpreadOverAllEndpoints(t *testing.T) {
	h, seen := newHeadless(t, 100), map[string]bool{}
	// The chance that these miss an endpoint is below 1e-27.
	for range 200 {
		addresses, _ := h.ask(dns.TypeA, false)
		for address := range addresses {
			seen[address] = true
		}
	}
	expect.Equal(t, "endpoints given out", len(seen), 100)
}

func TestAnswersFollowEndpointsAndTheirService(t *testing.T) {
	h := newHeadless(t, 4)
	count := func() int {
		addresses, _ := h.ask(dns.TypeA, false)
		return len(addresses)
	}
	expect.Equal(t, "at first", count(), 4)

	sick, remote, twin := endpoint(0), endpoint(1), endpoint(2)
	sick.Status, remote.Network, twin.Uid = workload.WorkloadStatus_UNHEALTHY, "east", "twin"
	h.opts.Store.Update(func(tx *mesh.Tx) {
		for _, w := range []*workload.Workload{sick, remote, twin} {
			expect.NoError(t, tx.PutWorkload("", w))
		}
	})
	expect.Equal(t, "with one unhealthy and one on another network", count(), 2)

	h.opts.Store.Update(func(tx *mesh.Tx) {
		expect.NoError(t, tx.PutService("", &workload.Service{
			Name: "big", Namespace: "shop", Hostname: headlessHost, LoadBalancing: &workload.LoadBalancing{HealthPolicy: workload.LoadBalancing_ALLOW_ALL},
		}))
	})
	expect.Equal(t, "once the Service takes unhealthy ones", count(), 3)
}
