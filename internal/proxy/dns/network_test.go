package dns

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/leaks"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestMain(m *testing.M) {
	nstest.Enter()
	leaks.Main(m)
}

const (
	patience                 = time.Minute
	clusterDNS, privateDNS   = "10.0.0.10:53", "10.0.0.11:53"
	clusterDNSv6, deadServer = "[fd00::10]:53", "10.0.0.12:53"
)

// nameServer tells in a TXT record who asked whom. It also has an SRV record,
// a zone to transfer, and a name that it never answers.
func nameServer(t *testing.T, ns *netns.NS, address string) {
	t.Helper()
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) {
		name, reply := q.Question[0].Name, new(dns.Msg).SetReply(q)
		add := func(list *[]dns.RR, text string) { *list = append(*list, expect.Must(dns.NewRR(text))) }
		switch name {
		case "silent.test.":
			return
		case "who.test.":
			client, _, _ := net.SplitHostPort(w.RemoteAddr().String())
			add(&reply.Answer, fmt.Sprintf(`who.test. 1 TXT "%s asked %s over %s"`, client, address, w.RemoteAddr().Network()))
		case "outside.test.":
			if q.Question[0].Qtype == dns.TypeA {
				add(&reply.Answer, "outside.test. 77 A 192.0.2.1")
			}
		case "_db._tcp.many.shop.svc.cluster.local.":
			add(&reply.Answer, name+" 5 SRV 0 1 5432 p0.many.shop.svc.cluster.local.")
			add(&reply.Extra, "p0.many.shop.svc.cluster.local. 5 A 10.1.0.0")
		case "zone.test.":
			_ = w.WriteMsg(reply)
		default:
			reply.Rcode = dns.RcodeNameError
		}
		_ = w.WriteMsg(reply)
	})
	var udp net.PacketConn
	nstest.Do(t, ns, func() (err error) {
		udp, err = net.ListenPacket("udp", address)
		return err
	})
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: nstest.Listen(t, ns, address)}} {
		started := make(chan struct{})
		server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
		t.Cleanup(func() { _ = server.Shutdown() })
	}
}

func startServer(t *testing.T, opts Options) *Server {
	t.Helper()
	opts.Log = slog.New(slog.NewTextHandler(t.Output(), nil))
	server := expect.Must(NewServer(opts))
	var running sync.WaitGroup
	running.Go(func() { _ = server.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return server
}

func attach(t *testing.T, server *Server, ns *netns.NS) *Attachment {
	t.Helper()
	a := expect.Must(server.Attach(Pod{
		Namespace: "shop", Name: "web", NS: ns, Mark: redirect.ProxyMark, Lookups: &Lookups{},
		Workload: func() *mesh.Workload { return server.opts.Store.Snapshot().Workload("0") },
		Sockets:  expect.Must(Listen(ns, ListenOptions{Port: redirect.DNSPort, IPv6: true, Mark: redirect.ProxyMark, ReusePort: true})),
	}))
	t.Cleanup(a.Close)
	return a
}

// podWithNameServers returns a pod at 10.0.0.2 and fd00::2 that is not yet captured.
func podWithNameServers(t *testing.T) *netns.NS {
	t.Helper()
	pod, outside := nstest.New(t), nstest.New(t)
	nstest.Veth(t, nstest.End{NS: pod, Addrs: []string{"10.0.0.2/24", "fd00::2/64"}},
		nstest.End{NS: outside, Addrs: []string{"10.0.0.10/24", "10.0.0.11/24", "10.0.0.12/24", "fd00::10/64"}})
	for _, address := range []string{clusterDNS, privateDNS, clusterDNSv6} {
		nameServer(t, outside, address)
	}
	return pod
}

func capture(t *testing.T, pod *netns.NS, backend redirect.Backend) {
	t.Helper()
	if backend == redirect.EBPF {
		nstest.NeedRealRoot(t)
	}
	r := expect.Must(redirect.New(backend))
	t.Cleanup(func() { r.Close() })
	if err := r.Apply(pod, redirect.Config{DNS: true, IPv6: true}); err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T, pod *netns.NS, network, server string) *dns.Conn {
	t.Helper()
	conn, err := nstest.Dial(t.Context(), pod, network, server)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return &dns.Conn{Conn: conn, UDPSize: dns.MaxMsgSize}
}

func ask(t *testing.T, pod *netns.NS, network, server string, q *dns.Msg) (reply *dns.Msg, size int) {
	t.Helper()
	conn := connect(t, pod, network, server)
	defer conn.Close()
	err := conn.WriteMsg(q)
	wire, readErr := conn.ReadMsgHeader(nil)
	reply = new(dns.Msg)
	if err := errors.Join(err, readErr, reply.Unpack(wire)); err != nil || reply.Id != q.Id {
		t.Fatalf("asking %s over %s for %v: %v", server, network, q.Question, err)
	}
	return reply, len(wire)
}

func capturedPod(t *testing.T, opts Options) (*netns.NS, *Attachment) {
	t.Helper()
	pod := podWithNameServers(t)
	capture(t, pod, redirect.NFTables)
	return pod, attach(t, startServer(t, opts), pod)
}
