package dns

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func testOptions(t testing.TB) Options {
	t.Helper()
	store := mesh.NewStore()
	store.Update(func(tx *mesh.Tx) {
		check := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		service := func(s *workload.Service, vips ...string) {
			for _, vip := range vips {
				network, ip, _ := strings.Cut(vip, "/")
				s.Addresses = append(s.Addresses, &workload.NetworkAddress{Network: network, Address: netip.MustParseAddr(ip).AsSlice()})
			}
			check(tx.PutService("", s))
		}
		service(&workload.Service{Name: "db", Namespace: "shop", Hostname: "db.shop.svc.cluster.local"}, "/10.96.0.1", "/fd96::1", "east/10.97.0.1")
		service(&workload.Service{Name: "v4", Namespace: "bank", Hostname: "v4.bank.svc.cluster.local", IpFamilies: workload.IPFamilies_IPV4_ONLY}, "/10.96.0.2", "/fd96::2")
		service(&workload.Service{Namespace: "bank", Hostname: "*.wild.test"}, "/240.0.0.1")
		service(&workload.Service{Namespace: "bank", Hostname: "private.test", Visibility: workload.Service_NAMESPACE}, "/240.0.0.2")
		service(&workload.Service{Namespace: "a", Hostname: "shared.test"}, "/240.0.0.3")
		service(&workload.Service{Namespace: "preferred", Hostname: "shared.test"}, "/240.0.0.4")
		service(&workload.Service{Namespace: "shop", Hostname: "novip.test"})
		service(&workload.Service{Name: "many", Namespace: "shop", Hostname: "many.shop.svc.cluster.local"})
		for i := range 43 {
			check(tx.PutWorkload("", &workload.Workload{
				Uid: fmt.Sprint(i), Namespace: "shop", CanonicalName: "web", Addresses: [][]byte{{10, 1, 0, byte(i)}}, Status: workload.WorkloadStatus(i / 42),
				Services: map[string]*workload.PortList{"shop/many.shop.svc.cluster.local": {}},
			}))
		}
	})
	return Options{Store: store, ClusterDomain: "cluster.local", PreferredNamespace: "preferred", IPv6: true}
}

func question(name string, kind uint16) *dns.Msg { return new(dns.Msg).SetQuestion(name, kind) }

func records(reply *dns.Msg) string {
	var all []string
	for _, record := range slices.Concat(reply.Answer, reply.Extra) {
		all = append(all, strings.Join(strings.Fields(record.String()), " "))
	}
	return strings.TrimSpace(dns.RcodeToString[reply.Rcode] + " " + strings.Join(all, "; "))
}

func TestMeshNames(t *testing.T) {
	opts := testOptions(t)
	const forwarded = ""
	for asked, want := range map[string]string{
		"A db.shop.svc.cluster.local.":      "NOERROR db.shop.svc.cluster.local. 30 IN A 10.96.0.1",
		"AAAA Db.Shop.svc.cluster.local.":   "NOERROR Db.Shop.svc.cluster.local. 30 IN AAAA fd96::1",
		"AAAA v4.bank.svc.cluster.local.":   "NOERROR",
		"A db.":                             forwarded,
		"A db.shop.":                        forwarded,
		"A db.shop.svc.":                    forwarded,
		"A v4.bank.shop.svc.cluster.local.": forwarded,
		"A a.b.wild.test.":                  "NOERROR a.b.wild.test. 30 IN A 240.0.0.1",
		"A a.wild.test.cluster.local.":      forwarded,
		"A shared.test.":                    "NOERROR shared.test. 30 IN A 240.0.0.4",
		"A v4.":                             forwarded,
		"A wild.test.":                      forwarded,
		`A a\.wild.test.`:                   forwarded,
		"A private.test.":                   forwarded,
		"A novip.test.":                     forwarded,
		"A p0.many.shop.svc.cluster.local.": forwarded,
		"SRV many.shop.svc.cluster.local.":  forwarded,
		"A .":                               forwarded,
	} {
		kind, name, _ := strings.Cut(asked, " ")
		wire, _ := question(name, dns.StringToType[kind]).Pack()
		q, _ := parseQuery(wire, false)
		got := forwarded
		if wire := opts.answer(opts.Store.Snapshot(), client{namespace: "shop"}, q).final(); wire != nil {
			var reply dns.Msg
			if err := reply.Unpack(wire); err != nil || !reply.Authoritative {
				t.Errorf("%s: %v, %v", asked, reply, err)
			}
			got = records(&reply)
		}
		if got != want {
			t.Errorf("%s\n got %q\nwant %q", asked, got, want)
		}
	}
}

func FuzzEveryReplyFitsAndMatchesItsQuery(f *testing.F) {
	const many = "many.shop.svc.cluster.local."
	for _, seed := range []*dns.Msg{question("db.shop.svc.cluster.local.", dns.TypeA), question(many, dns.TypeA), question(many, dns.TypeA).SetEdns0(600, true)} {
		wire, _ := seed.Pack()
		f.Add(wire)
		f.Add(wire[:headerSize+1])
	}
	opts := testOptions(f)
	f.Fuzz(func(t *testing.T, wire []byte) {
		q, ok := parseQuery(wire, false)
		if !ok {
			return
		}
		limit := dns.MinMsgSize
		if q.msg != nil && q.msg.IsEdns0() != nil {
			limit = max(limit, int(q.msg.IsEdns0().UDPSize()))
		}
		for _, out := range [][]byte{opts.answer(opts.Store.Snapshot(), client{namespace: "shop"}, q).reply, q.failure()} {
			var reply dns.Msg
			if out != nil && (reply.Unpack(out) != nil || reply.Id != q.id() || !reply.Response || len(out) > limit) {
				t.Errorf("%x got %x", wire, out)
			}
		}
	})
}

func FuzzConntrackReplyHasAServerOrNone(f *testing.F) {
	seed, _ := flowRequest(17, netip.MustParseAddrPort("127.0.0.1:15053"), netip.MustParseAddrPort("10.0.0.2:9"))
	f.Add(seed)
	original := slices.Clone(seed)
	original[22] = ctTupleOriginal
	f.Add(original)
	f.Fuzz(func(t *testing.T, reply []byte) {
		if server, err := parseFlow(reply); err != nil && server.IsValid() {
			t.Errorf("%s and %v", server, err)
		}
	})
}
