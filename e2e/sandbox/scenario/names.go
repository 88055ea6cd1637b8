package scenario

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const manyAddresses = 42

func names() []scenario {
	var many []string
	for i := range manyAddresses {
		many = append(many, fmt.Sprint("${ext}.1.", i+1))
	}
	return []scenario{{
		name: "names of the mesh are answered locally", namespace: "names",
		pods: []pod{client()},
		manifests: service("api", "clusterIP: ${vip}.1") + serviceEntry("entry", "addresses: [${ext}.0.1]") +
			object("networking.istio.io/v1", "ServiceEntry", "wildcard",
				"spec: {hosts: ['*.wild.test'], addresses: [${ext}.0.2], ports: [{name: tcp, number: 80, protocol: TCP}]}"),
		check: func(r *run) {
			for _, network := range []string{"udp", "tcp"} {
				for name, want := range map[string]string{
					"API.${ns}.svc.cluster.local.": "${vip}.1", "entry.${ns}.test.": "${ext}.0.1",
					"any.thing.wild.test.": "${ext}.0.2", "unknown.test.": "NXDOMAIN",
				} {
					r.expectAddresses(network, name, want)
				}
				// ztunnel completes names, and strips search domains.
				for name, want := range map[string]string{"api.": "${vip}.1", "api.${ns}.": "${vip}.1", "entry.${ns}.test.${ns}.svc.cluster.local.": "${ext}.0.1"} {
					if !r.has(ZtunnelClient) {
						want = "NXDOMAIN"
					}
					r.expectAddresses(network, name, want)
				}
			}
			if reply := r.query("client", "udp", sandbox.DNSAddr, r.question("entry.${ns}.test.", dns.TypeAAAA)); summary(reply) != "NOERROR" {
				r.Errorf("a family that the service lacks: %s", reply)
			}
		},
	}, {
		name: "a large answer is cut to what the client can take", namespace: "large",
		pods:      []pod{client()},
		manifests: serviceEntry("many", "addresses: ["+strings.Join(many, ", ")+"]"),
		check: func(r *run) {
			for _, c := range []struct {
				network string
				edns    uint16
				limit   int
				whole   bool
			}{{"udp", 0, 512, false}, {"udp", 600, 600, false}, {"udp", 1232, 1232, true}, {"tcp", 0, dns.MaxMsgSize, true}} {
				question := r.question("many.${ns}.test.", dns.TypeA)
				if c.edns > 0 {
					question.SetEdns0(c.edns, false)
				}
				reply, size := r.sizedQuery("client", c.network, sandbox.DNSAddr, question)
				if c.edns == 0 && r.has(ZtunnelClient) {
					c.limit, c.whole = dns.MaxMsgSize, true
				}
				if size > c.limit || reply.Truncated == c.whole || (len(reply.Answer) == manyAddresses) != c.whole {
					r.Errorf("%+v: got %d bytes and %d records, truncated: %t", c, size, len(reply.Answer), reply.Truncated)
				}
			}
		},
	}, {
		name: "other queries go unchanged to the server that the pod addressed", namespace: "forward",
		pods:      []pod{client(), outsider("uncaptured", ""), outsider("resolver", "")},
		manifests: service("db", "clusterIP: None, selector: {name: resolver}"),
		prepare:   func(r *run) { r.servePrivateDNS("resolver") },
		check: func(r *run) {
			resolver := r.expand("${resolver}:53")
			for _, network := range []string{"udp", "tcp"} {
				want := r.expand("${client}")
				if r.has(ZtunnelClient) {
					want = "NXDOMAIN"
				}
				if got := summary(r.query("client", network, resolver, r.question("who.private.test.", dns.TypeA))); got != want {
					r.Errorf("a private name over %s: got %s, want %s", network, got, want)
				}
				for _, name := range []string{"_tcp._tcp.db.${ns}.svc.cluster.local.", "db.${ns}.svc.cluster.local.", "db."} {
					question := r.question(name, dns.TypeSRV)
					captured, plain := r.query("client", network, resolver, question), r.query("uncaptured", network, resolver, question)
					if same := captured.String() == plain.String(); !same && !r.has(ZtunnelClient) {
						r.Errorf("SRV over %s with capture:\n%s\nand without:\n%s", network, captured, plain)
					}
				}
			}
		},
	}}
}

// servePrivateDNS answers SRV queries for full names, and A queries with the asker's address.
func (r *run) servePrivateDNS(pod string) {
	udp, err := r.mesh.Sandbox.ListenConfig(r.Context(), r.pod(pod)).ListenPacket(r.Context(), "udp", ":53")
	r.must(err)
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: r.mesh.Listen(r.pod(pod), 53)}} {
		server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply, name := new(dns.Msg).SetReply(query), query.Question[0].Name
			header := func(name string, kind uint16) dns.RR_Header {
				return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: 7}
			}
			switch asker, _, _ := net.SplitHostPort(w.RemoteAddr().String()); {
			case query.Question[0].Qtype == dns.TypeA:
				reply.Answer = []dns.RR{&dns.A{Hdr: header(name, dns.TypeA), A: net.ParseIP(asker)}}
			case strings.HasSuffix(name, ".cluster.local."):
				reply.Answer = []dns.RR{&dns.SRV{Hdr: header(name, dns.TypeSRV), Port: 5432, Target: "db-0.private.test."}}
				reply.Extra = []dns.RR{&dns.A{Hdr: header("db-0.private.test.", dns.TypeA), A: net.IPv4(192, 0, 2, 1)}}
			default:
				reply.Rcode = dns.RcodeNameError
			}
			_ = w.WriteMsg(reply)
		})
		started := make(chan struct{})
		server.NotifyStartedFunc = func() { close(started) }
		go server.ActivateAndServe() //nolint:errcheck // It ends with Shutdown.
		<-started
		r.Cleanup(func() { _ = server.Shutdown() })
	}
}

func (r *run) question(name string, kind uint16) *dns.Msg {
	return new(dns.Msg).SetQuestion(r.expand(name), kind)
}

func (r *run) query(from, network, server string, question *dns.Msg) *dns.Msg {
	r.Helper()
	reply, _ := r.sizedQuery(from, network, server, question)
	return reply
}

func (r *run) sizedQuery(from, network, server string, question *dns.Msg) (reply *dns.Msg, size int) {
	r.Helper()
	socket, err := r.mesh.Sandbox.Dial(r.Context(), r.pod(from), network, server)
	r.must(err)
	defer socket.Close()
	conn, buffer := &dns.Conn{Conn: socket}, make([]byte, dns.MaxMsgSize)
	r.must(errors.Join(socket.SetDeadline(deadline()), conn.WriteMsg(question)))
	size, err = conn.Read(buffer)
	r.must(err)
	reply = new(dns.Msg)
	r.must(reply.Unpack(buffer[:size]))
	return reply, size
}

// summary returns a reply's IPv4 addresses in order, or else its response code.
func summary(reply *dns.Msg) string {
	var addresses []string
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			addresses = append(addresses, a.A.String())
		}
	}
	if slices.Sort(addresses); addresses == nil {
		return dns.RcodeToString[reply.Rcode]
	}
	return strings.Join(addresses, " ")
}

func (r *run) expectAddresses(network, name, want string) {
	r.Helper()
	if got := summary(r.query("client", network, sandbox.DNSAddr, r.question(name, dns.TypeA))); got != r.expand(want) {
		r.Errorf("%s over %s: got %s, want %s", name, network, got, r.expand(want))
	}
}

// awaitAddress waits until a name has one address.
func (r *run) awaitAddress(name string) (address string) {
	r.Helper()
	expect.Soon(r.T, "an address for "+name, func() error {
		address = summary(r.query("client", "udp", sandbox.DNSAddr, r.question(name, dns.TypeA)))
		_, err := netip.ParseAddr(address)
		return err
	})
	return address
}
