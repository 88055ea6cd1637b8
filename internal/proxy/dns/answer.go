package dns

import (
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
	// maxAddresses is more than the largest message can hold.
	maxAddresses = dns.MaxMsgSize / 16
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

// answer returns the reply to a query for a mesh name, and else nil.
func (o *Options) answer(s *mesh.Snapshot, c client, q query) []byte {
	if !q.asksForAddress() {
		return nil
	}
	question := q.msg.Question[0]
	// An escape could hide a dot inside a label. No service has such a name.
	if strings.Contains(question.Name, `\`) {
		return nil
	}
	svc, alias := o.find(s, c, strings.ToLower(strings.TrimSuffix(question.Name, ".")))
	if svc == nil {
		return nil
	}
	if opt := q.msg.IsEdns0(); opt != nil && opt.Version() != 0 {
		return q.reply(dns.RcodeBadVers, nil)
	}
	addresses := o.addresses(s, c, svc, question.Qtype == dns.TypeAAAA)
	header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeCNAME, Class: dns.ClassINET, Ttl: answerTTL}
	var records []dns.RR
	if alias != "" && len(addresses) > 0 {
		// Clients check that the records are for the name that they asked for.
		records = append(records, &dns.CNAME{Hdr: header, Target: alias + "."})
		header.Name = alias + "."
	}
	header.Rrtype = question.Qtype
	for _, ip := range addresses {
		if ip.Is4() {
			records = append(records, &dns.A{Hdr: header, A: ip.AsSlice()})
		} else {
			records = append(records, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
		}
	}
	return q.reply(dns.RcodeSuccess, records)
}

func (o *Options) addresses(s *mesh.Snapshot, c client, svc *mesh.Service, v6 bool) []netip.Addr {
	var found []netip.Addr
	add := func(ip netip.Addr) {
		if ip.Is6() == v6 && (!v6 || o.IPv6) && svc.Families.Allows(ip) {
			found = append(found, ip)
		}
	}
	for _, vip := range svc.VIPs {
		if vip.Network == c.network {
			add(vip.Prefix.Addr())
		}
	}
	if len(svc.VIPs) == 0 {
		for _, w := range s.Endpoints(svc) {
			// A client cannot reach another network's pod by its address.
			if svc.Serves(w) && w.Network == c.network {
				for ip := range w.Addresses() {
					add(ip)
				}
			}
		}
	}
	slices.SortFunc(found, netip.Addr.Compare)
	found = slices.Compact(found)
	rand.Shuffle(len(found), func(i, j int) { found[i], found[j] = found[j], found[i] })
	return found[:min(len(found), maxAddresses)]
}

// reply builds a response that fits the query's transport.
func (q query) reply(rcode int, records []dns.RR) []byte {
	if q.msg != nil {
		reply := new(dns.Msg).SetRcode(q.msg, rcode)
		reply.Authoritative, reply.RecursionAvailable, reply.Answer = rcode == dns.RcodeSuccess, true, records
		size := dns.MinMsgSize
		if opt := q.msg.IsEdns0(); opt != nil {
			size = min(max(size, int(opt.UDPSize())), maxUDPAnswer)
			reply.SetEdns0(uint16(size), opt.Do())
		}
		if q.tcp {
			size = dns.MaxMsgSize
		}
		reply.Truncate(size)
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
