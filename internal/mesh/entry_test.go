package mesh_test

import (
	"net/netip"
	"testing"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const allocatedIP, writtenIP = "240.240.0.5", "198.51.100.9"

// sharer has one port, and no address if that is empty.
func sharer(namespace, hostname, address string, port uint32) *workload.Service {
	s := &workload.Service{Name: "db", Namespace: namespace, Hostname: hostname, Ports: []*workload.Port{{ServicePort: port, TargetPort: port}}}
	if address != "" {
		s.Addresses = []*workload.NetworkAddress{{Address: netip.MustParseAddr(address).AsSlice()}}
	}
	return s
}

func behindAWaypoint(s *workload.Service) *workload.Service {
	address := &workload.NetworkAddress{Address: netip.MustParseAddr("10.96.0.9").AsSlice()}
	s.Waypoint = &workload.GatewayAddress{Destination: &workload.GatewayAddress_Address{Address: address}, HboneMtlsPort: 15008}
	return s
}

// sharing makes the first service canonical, and adds a client in the namespace guest.
func sharing(t *testing.T, services ...*workload.Service) *mesh.Snapshot {
	store := mesh.NewStore()
	services[0].Canonical = true
	store.Update(func(tx *mesh.Tx) {
		expect.NoError(t, tx.PutWorkload("", &workload.Workload{Uid: "client", Namespace: "guest"}))
		for _, s := range services {
			expect.NoError(t, tx.PutService("", s))
		}
	})
	return store.Snapshot()
}

func TestAnEntryWithNoAddressGivesWayOnlyWhereItLosesNothing(t *testing.T) {
	bare := func() *workload.Service { return sharer("platform", "pay.test", "", 443) }
	for name, c := range map[string]struct {
		first, second *workload.Service
		want          string
	}{
		"to an allocated address": {bare(), sharer("team", "pay.test", allocatedIP, 443), "team"},
		"to a written address":    {bare(), sharer("team", "pay.test", writtenIP, 443), "platform"},
		"to a waypoint":           {bare(), behindAWaypoint(sharer("team", "pay.test", allocatedIP, 443)), "platform"},
		"from a waypoint":         {behindAWaypoint(bare()), sharer("team", "pay.test", allocatedIP, 443), "platform"},
	} {
		expect.Equal(t, name, sharing(t, c.first, c.second).Answering("pay.test", "guest", "").Namespace, c.want)
	}
}

func TestWhichEntryJudgesAPortOfASharedHost(t *testing.T) {
	const service = "db.shop.svc.cluster.local"
	for name, c := range map[string]struct {
		first, second *workload.Service
		address, want string
	}{
		"one that has given way":       {sharer("platform", "pay.test", "", 80), sharer("team", "pay.test", allocatedIP, 80), allocatedIP, "platform/pay.test"},
		"one that adds the port":       {sharer("platform", "pay.test", writtenIP, 81), sharer("team", "pay.test", allocatedIP, 80), writtenIP, "team/pay.test"},
		"not at an address DNS lacks":  {sharer("team", "pay.test", allocatedIP, 80), sharer("platform", "pay.test", writtenIP, 81), writtenIP, ""},
		"not a Service of that name":   {sharer("shop", service, "10.96.0.1", 80), sharer("guest", service, writtenIP, 81), writtenIP, ""},
		"not another host's, if found": {sharer("aaa", "other.test", allocatedIP, 80), sharer("guest", "db.test", allocatedIP, 80), allocatedIP, "guest/db.test"},
	} {
		s, got := sharing(t, c.first, c.second), ""
		if e := s.Egress(mesh.Outbound{Source: s.Workload("client"), Destination: netip.AddrPortFrom(netip.MustParseAddr(c.address), 80)}); e.Entry != nil {
			got = e.Entry.Key
		}
		expect.Equal(t, name, got, c.want)
	}
}
