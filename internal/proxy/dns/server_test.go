package dns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns/redirect"
)

func TestCaptureDoesNotChangeAnswersOutsideTheMesh(t *testing.T) {
	for _, backend := range []redirect.Backend{redirect.NFTables, redirect.EBPF} {
		t.Run(string(backend), func(t *testing.T) {
			pod := podWithNameServers(t)
			askAll := func() (answers []string) {
				for _, server := range []string{clusterDNS, privateDNS, clusterDNSv6} {
					for _, network := range []string{"udp", "tcp"} {
						for _, q := range []*dns.Msg{
							question("who.test.", dns.TypeTXT), question("outside.test.", dns.TypeA), question("gone.test.", dns.TypeA),
							question("_db._tcp.many.shop.svc.cluster.local.", dns.TypeSRV), question("_db._tcp.many.", dns.TypeSRV),
						} {
							reply, _ := ask(t, pod, network, server, q)
							reply.Id = 0
							answers = append(answers, reply.String())
						}
					}
				}
				return answers
			}
			before := askAll()
			attach(t, startServer(t, testOptions(t)), pod)
			capture(t, pod, backend)
			for i, after := range askAll() {
				if after != before[i] {
					t.Errorf("without capture:\n%s\nwith it:\n%s", before[i], after)
				}
			}
			for _, server := range []string{privateDNS, clusterDNSv6} {
				if reply, _ := ask(t, pod, "udp", server, question("db.shop.svc.cluster.local.", dns.TypeA)); len(reply.Answer) != 1 {
					t.Errorf("a mesh name got %s", reply)
				}
			}
		})
	}
}

func TestLargeAnswersFitTheirTransport(t *testing.T) {
	pod, _ := capturedPod(t, testOptions(t))
	for _, c := range []struct {
		network     string
		edns, limit int
		truncated   bool
	}{{"udp", 0, 512, true}, {"udp", 100, 512, true}, {"udp", 600, 600, true}, {"udp", 1232, 1232, false}, {"tcp", 0, dns.MaxMsgSize, false}} {
		q := question("many.shop.svc.cluster.local.", dns.TypeA)
		if c.edns > 0 {
			q.SetEdns0(uint16(c.edns), false)
		}
		reply, size := ask(t, pod, c.network, clusterDNS, q)
		if size > c.limit || reply.Truncated != c.truncated || (len(reply.Answer) == 42) == c.truncated || (reply.IsEdns0() != nil) != (c.edns > 0) {
			t.Errorf("%+v: %d bytes, %d records, truncated %t", c, size, len(reply.Answer), reply.Truncated)
		}
	}
}

func TestTCPCarriesPipelinedQueriesTransfersAndAHalfClose(t *testing.T) {
	pod, _ := capturedPod(t, testOptions(t))
	conn := connect(t, pod, "tcp", clusterDNS)
	for _, q := range []*dns.Msg{question("zone.test.", dns.TypeAXFR), question("db.shop.svc.cluster.local.", dns.TypeA), question("outside.test.", dns.TypeA)} {
		if err := conn.WriteMsg(q); err != nil {
			t.Fatal(err)
		}
	}
	_ = conn.Conn.(*net.TCPConn).CloseWrite()
	got := map[string]int{}
	for reply, err := conn.ReadMsg(); err == nil; reply, err = conn.ReadMsg() {
		got[reply.Question[0].Name]++
	}
	if fmt.Sprint(got) != "map[db.shop.svc.cluster.local.:1 outside.test.:1 zone.test.:2]" {
		t.Errorf("replies: %v", got)
	}
}

func TestADeadServerGivesAFailureAndMetricsGoWithThePod(t *testing.T) {
	opts, registry := testOptions(t), prometheus.NewRegistry()
	opts.Registerer = registry
	pod, attachment := capturedPod(t, opts)
	for _, network := range []string{"udp", "tcp"} {
		if reply, _ := ask(t, pod, network, deadServer, question("outside.test.", dns.TypeA)); reply.Rcode != dns.RcodeServerFailure {
			t.Errorf("%s: %s", network, reply)
		}
	}
	families := expect.Must(registry.Gather())
	for _, family := range families {
		if text := family.String(); len(family.Metric) != 2 || !strings.Contains(text, `"web"`) || !strings.Contains(text, `"tcp"`) {
			t.Errorf("%s", text)
		}
	}
	attachment.Close()
	if left := expect.Must(registry.Gather()); len(families) != 4 || len(left) != 0 {
		t.Errorf("%d families, and after the pod went: %v", len(families), left)
	}
}

func TestAQueryStraightToTheProxyGoesToTheProxysServer(t *testing.T) {
	opts := testOptions(t)
	for _, server := range []string{"127.0.0.1:15053", deadServer, privateDNS} {
		opts.Fallback = append(opts.Fallback, netip.MustParseAddrPort(server))
	}
	pod, _ := capturedPod(t, opts)
	if reply, _ := ask(t, pod, "tcp", "127.0.0.1:15053", question("who.test.", dns.TypeTXT)); !strings.Contains(records(reply), privateDNS) {
		t.Errorf("%s", reply)
	}
}

func TestQueriesAreServedWhileControlIsAwayAtStart(t *testing.T) {
	opts := testOptions(t)
	opts.Synced = make(chan struct{})
	pod, _ := capturedPod(t, opts)
	if reply, _ := ask(t, pod, "udp", clusterDNS, question("outside.test.", dns.TypeA)); len(reply.Answer) != 1 {
		t.Errorf("%s", reply)
	}
}

func TestMeshNamesAreAnsweredWhileAPodIsAtItsLimit(t *testing.T) {
	pod, attachment := capturedPod(t, testOptions(t))
	attachment.waiting.Add(maxWaitingQueries)
	for name, want := range map[string]int{"db.shop.svc.cluster.local.": dns.RcodeSuccess, "outside.test.": dns.RcodeServerFailure} {
		if reply, _ := ask(t, pod, "udp", clusterDNS, question(name, dns.TypeA)); reply.Rcode != want {
			t.Errorf("%s", reply)
		}
	}
}

func TestClosingAPodEndsItsQueriesAndFreesItsSockets(t *testing.T) {
	pod, attachment := capturedPod(t, testOptions(t))
	for _, network := range []string{"udp", "tcp"} {
		conn := connect(t, pod, network, clusterDNS)
		// The second answer shows that the first query has been taken.
		if err := errors.Join(conn.WriteMsg(question("silent.test.", dns.TypeA)), conn.WriteMsg(question("db.shop.svc.cluster.local.", dns.TypeA))); err != nil {
			t.Fatal(err)
		}
		expect.Must(conn.ReadMsg())
	}
	attachment.Close()
	if sockets := expect.Must(pod.Listeners()); len(sockets) > 0 || attachment.waiting.Load()+attachment.tcpClients.Load() > 0 {
		t.Errorf("left: %v", sockets)
	}
}

func TestIdlePodsHoldNoGoroutineAndPodsWithoutIPv6AreServed(t *testing.T) {
	server, pod := startServer(t, testOptions(t)), nstest.New(t)
	nstest.Sysctl(t, pod, "net/ipv6/conf/lo/disable_ipv6", "1")
	before := runtime.NumGoroutine()
	for range 100 {
		attach(t, server, pod)
	}
	if more := runtime.NumGoroutine() - before; more > 10 {
		t.Errorf("%d more goroutines", more)
	}
	if reply, _ := ask(t, pod, "udp", "127.0.0.1:15053", question("db.shop.svc.cluster.local.", dns.TypeA)); len(reply.Answer) != 1 {
		t.Errorf("%s", reply)
	}
}

func TestResolvConf(t *testing.T) {
	path := t.TempDir() + "/resolv.conf"
	if conf, err := ReadServers(path); err != nil || conf != nil {
		t.Errorf("missing file: %v, %v", conf, err)
	}
	_ = os.WriteFile(path, []byte("nameserver 10.0.0.10\nnameserver junk\nsearch Corp.Test. b.test\n"), 0o600)
	if conf, err := ReadServers(path); fmt.Sprint(conf) != "[10.0.0.10:53]" {
		t.Errorf("%v, %v", conf, err)
	}
}

// musl asks all of its servers at once, with one socket and one ID.
func TestOneSocketCanAskTwoServersAtOnce(t *testing.T) {
	pod, _ := capturedPod(t, testOptions(t))
	var conn net.PacketConn
	nstest.Do(t, pod, func() (err error) {
		conn, err = net.ListenPacket("udp4", "0.0.0.0:0")
		return err
	})
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	wire, servers := expect.Must(question("who.test.", dns.TypeTXT).Pack()), []string{clusterDNS, privateDNS}
	for _, server := range servers {
		expect.Must(conn.WriteTo(wire, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(server))))
	}
	for range servers {
		buffer := make([]byte, dns.MinMsgSize)
		n, from, err := conn.ReadFrom(buffer)
		if err != nil || !strings.Contains(string(buffer[:n]), "10.0.0.2 asked "+from.String()) {
			t.Errorf("%q came from %v: %v", buffer[:n], from, err)
		}
	}
}
