package redirect

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

// loop runs a benchmark and reports its CPU time too, which other load on the machine disturbs less.
func loop(b *testing.B, op func()) {
	used := func() int64 {
		var now unix.Timespec
		expect.NoError(b, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now))
		return now.Nano()
	}
	start := used()
	for b.Loop() {
		op()
	}
	b.ReportMetric(float64(used()-start)/float64(b.N), "cpu-ns/op")
}

func BenchmarkApply(b *testing.B) {
	for _, backend := range []Backend{NFTables, EBPF} {
		b.Run(string(backend), func(b *testing.B) {
			r := newRedirector(b, backend)
			for b.Loop() {
				b.StopTimer()
				ns := newNS(b)
				nstest.Veth(b, nstest.End{NS: ns}, nstest.End{NS: newNS(b)})
				b.StartTimer()
				expect.NoError(b, r.Apply(ns, fullConfig()))
			}
		})
	}
}

func BenchmarkVerify(b *testing.B) {
	for _, backend := range []Backend{NFTables, EBPF} {
		b.Run(string(backend), func(b *testing.B) {
			r, ns := newRedirector(b, backend), newNS(b)
			nstest.Veth(b, nstest.End{NS: ns}, nstest.End{NS: newNS(b)})
			expect.NoError(b, r.Apply(ns, fullConfig()))
			b.ReportAllocs()
			loop(b, func() {
				expect.NoError(b, r.Verify(ns, fullConfig()))
			})
		})
	}
}

// BenchmarkCaptured measures what capture adds to a pod's outbound traffic, as far as the proxy's listener.
func BenchmarkCaptured(b *testing.B) {
	for _, backend := range []Backend{NFTables, EBPF} {
		pod := newNS(b)
		nstest.Veth(b, nstest.End{NS: newNS(b), Addrs: []string{v4.node + "/24"}}, nstest.End{NS: pod, Addrs: []string{v4.pod + "/24"}})
		expect.NoError(b, newRedirector(b, backend).Apply(pod, fullConfig()))
		// One thread plays both ends with blocking calls, so the scheduler stays out of the figures.
		socket := func() int {
			fd, err := pod.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
			expect.NoError(b, err)
			return fd
		}
		listener := socket()
		defer unix.Close(listener)
		timeout := unix.NsecToTimeval(int64(10 * time.Second))
		expect.NoError(b, errors.Join(
			unix.SetsockoptTimeval(listener, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout),
			unix.SetsockoptInt(listener, unix.SOL_SOCKET, unix.SO_MARK, ProxyMark),
			unix.SetsockoptInt(listener, unix.SOL_IP, unix.IP_TRANSPARENT, 1),
			unix.Bind(listener, &unix.SockaddrInet4{Port: OutboundPort}), unix.Listen(listener, 128)))
		connect := func() (app, proxy int) {
			app = socket()
			expect.NoError(b, unix.SetsockoptLinger(app, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
			expect.NoError(b, unix.Connect(app, &unix.SockaddrInet4{Port: 80, Addr: netip.MustParseAddr(v4.node).As4()}))
			proxy, _, err := unix.Accept(listener)
			expect.NoError(b, err)
			return app, proxy
		}
		b.Run(string(backend)+"/connect", func(b *testing.B) {
			loop(b, func() {
				app, proxy := connect()
				unix.Close(app)
				unix.Close(proxy)
			})
		})
		for name, size := range map[string]int{"100B": 100, "32kB": 32 << 10} {
			b.Run(string(backend)+"/roundtrip"+name, func(b *testing.B) {
				app, proxy := connect()
				defer unix.Close(app)
				defer unix.Close(proxy)
				buf := make([]byte, size)
				loop(b, func() {
					for _, way := range [][2]int{{app, proxy}, {proxy, app}} {
						_, err := unix.Write(way[0], buf)
						for n, got := 0, 0; err == nil && got < size; got += n {
							n, err = unix.Read(way[1], buf[got:])
						}
						expect.NoError(b, err)
					}
				})
			})
		}
	}
}
