package dns

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
)

const (
	headerSize = 12
	answerTTL  = 30
	// maxUDPAnswer bounds an answer whatever size the client advertises.
	maxUDPAnswer = 4096
	// minRecordSize is that of an A record with a compressed name.
	minRecordSize = 16
)

// query is one message from a pod.
type query struct {
	wire []byte
	tcp  bool
	// msg is nil if wire does not parse. It is still forwarded, because the
	// server may understand it.
	msg *dns.Msg
}

// parseQuery returns false for what is no query at all.
func parseQuery(wire []byte, tcp bool) (query, bool) {
	q := query{wire: wire, tcp: tcp}
	if len(wire) < headerSize || wire[2]&0x80 != 0 {
		return q, false
	}
	if msg := new(dns.Msg); msg.Unpack(wire) == nil && len(msg.Question) == 1 {
		q.msg = msg
	}
	return q, true
}

func (q query) id() uint16 { return binary.BigEndian.Uint16(q.wire) }

// asksForAddress reports whether the mesh might answer the query.
func (q query) asksForAddress() bool {
	if q.msg == nil || q.msg.Opcode != dns.OpcodeQuery || q.msg.IsTsig() != nil {
		return false
	}
	question := q.msg.Question[0]
	return question.Qclass == dns.ClassINET && (question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA)
}

// verdict is what the mesh has to say to a query.
type verdict struct {
	// reply is nil if it has nothing.
	reply []byte
	// deferred says that the reply counts only if the pod's own server does not know the name.
	deferred bool
}

// final returns the reply, unless the query must be forwarded.
func (v verdict) final() []byte {
	if v.deferred {
		return nil
	}
	return v.reply
}

func (o *Options) answer(s *mesh.Snapshot, c client, q query) verdict {
	if !q.asksForAddress() {
		return verdict{}
	}
	question := q.msg.Question[0]
	// An escape could hide a dot inside a label. No service has such a name.
	if strings.Contains(question.Name, `\`) {
		return verdict{}
	}
	svc := o.find(s, c, strings.ToLower(strings.TrimSuffix(question.Name, ".")))
	inCluster := svc != nil && strings.HasSuffix(svc.Hostname, ".svc."+o.ClusterDomain)
	// Without a VIP, only a headless service has addresses to give.
	if svc == nil || len(svc.SeenBy(c.namespace, svc.VIPs)) == 0 && (!inCluster || !s.Roster(svc, c.network).Served) {
		return verdict{}
	}
	if opt := q.msg.IsEdns0(); opt != nil && opt.Version() != 0 {
		return verdict{reply: q.reply(dns.RcodeBadVers, nil)}
	}
	v6 := question.Qtype == dns.TypeAAAA
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: answerTTL}
	var records []dns.RR
	// This many are too many for the message, so a reply that leaves some out says that it is truncated.
	for _, ip := range sample(o.addresses(s, c, svc, v6), q.room()/minRecordSize) {
		if v6 {
			records = append(records, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
		} else {
			records = append(records, &dns.A{Hdr: header, A: ip.AsSlice()})
		}
	}
	reply := q.reply(dns.RcodeSuccess, records)
	if svc.Entry {
		return verdict{reply, o.defersTo(s, c, svc)}
	}
	return verdict{reply: reply, deferred: v6 && !o.IPv6}
}

// addresses returns a list that may be shared, and that holds no address twice.
func (o *Options) addresses(s *mesh.Snapshot, c client, svc *mesh.Service, v6 bool) []netip.Addr {
	family := netip.IPv4Unspecified()
	if v6 {
		family = netip.IPv6Unspecified()
	}
	if v6 && !o.IPv6 || !svc.Families.Allows(family) {
		return nil
	}
	vips := svc.SeenBy(c.namespace, svc.VIPs)
	if len(vips) == 0 {
		// A client cannot reach another network's pod by its address.
		roster := s.Roster(svc, c.network)
		if v6 {
			return roster.IPv6
		}
		return roster.IPv4
	}
	var found []netip.Addr
	// An address that the network routes also takes datagrams.
	hasReal := slices.ContainsFunc(vips, func(vip mesh.VIP) bool { return vip.Network == c.network && !mesh.IsVirtual(vip.Prefix.Addr()) })
	for _, vip := range vips {
		if ip := vip.Prefix.Addr(); ip.Is6() == v6 && vip.Network == c.network && (!hasReal || !svc.Entry || !mesh.IsVirtual(ip)) {
			found = append(found, ip)
		}
	}
	slices.SortFunc(found, netip.Addr.Compare)
	return slices.Compact(found)
}

// sample returns up to n of the addresses, in random order. It is the first n steps of a
// Fisher-Yates shuffle, with the swaps kept aside so that all is neither copied nor changed.
func sample(all []netip.Addr, n int) []netip.Addr {
	chosen := make([]netip.Addr, min(n, len(all)))
	swapped := make(map[int]netip.Addr, len(chosen))
	at := func(i int) netip.Addr { return cmp.Or(swapped[i], all[i]) }
	for i := range chosen {
		j := i + rand.IntN(len(all)-i)
		chosen[i], swapped[j] = at(j), at(i)
	}
	return chosen
}

// udpSize is the largest datagram that may answer a query that parses.
func (q query) udpSize() int {
	if opt := q.msg.IsEdns0(); opt != nil {
		return min(max(dns.MinMsgSize, int(opt.UDPSize())), maxUDPAnswer)
	}
	return dns.MinMsgSize
}

// room is the largest reply to a query that parses.
func (q query) room() int {
	if q.tcp {
		return dns.MaxMsgSize
	}
	return q.udpSize()
}

// reply builds a response that fits the query's transport.
func (q query) reply(rcode int, records []dns.RR) []byte {
	if q.msg != nil {
		reply := new(dns.Msg).SetRcode(q.msg, rcode)
		reply.Authoritative, reply.RecursionAvailable, reply.Answer = rcode == dns.RcodeSuccess, true, records
		if opt := q.msg.IsEdns0(); opt != nil {
			reply.SetEdns0(uint16(q.udpSize()), opt.Do())
		}
		reply.Truncate(q.room())
		if wire, err := reply.Pack(); err == nil {
			return wire
		}
	}
	// A bare header, with the query's ID, opcode and RD bit.
	wire := make([]byte, headerSize)
	wire[0], wire[1], wire[2], wire[3] = q.wire[0], q.wire[1], 0x80|q.wire[2]&0x79, dns.RcodeServerFailure
	return wire
}

func (q query) failure() []byte { return q.reply(dns.RcodeServerFailure, nil) }
