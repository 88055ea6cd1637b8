package redirect

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

func TestMain(m *testing.M) { nstest.Main(m) }

const (
	patience = 30 * time.Second
	// silence is how long a connection that must not open is given. A slow machine only makes that check weaker.
	silence = 200 * time.Millisecond
)

// addrs is the lab's plan for one family. The node also holds far and probe.
type addrs struct {
	name, node, pod, far, probe, localhost, nested string
}

var (
	v4 = addrs{"IPv4", "10.0.0.1", "10.0.0.2", "10.9.0.1", "10.7.0.127", "127.0.0.1", "10.1.0.2"}
	v6 = addrs{"IPv6", "fd00::1", "fd00::2", "fd09::1", "fd07::127", "::1", "fd01::2"}
)

func at(ip string, port int) string { return net.JoinHostPort(ip, fmt.Sprint(port)) }

func fullConfig() Config {
	return Config{IPv6: true, DNS: true, ProbeIPv4: netip.MustParseAddr(v4.probe), ProbeIPv6: netip.MustParseAddr(v6.probe)}
}

// lab is a pod and its node. Every server in it greets with a line that says who it is, and then echoes.
type lab struct {
	*testing.T
	r         *Redirector
	node, pod *netns.NS
}

func newRedirector(t testing.TB, backend Backend) *Redirector {
	t.Helper()
	if backend == EBPF {
		nstest.NeedRealRoot(t)
	}
	r, err := New(backend)
	if backend == EBPF && errors.Is(err, ErrNotSupported) && nstest.KernelBefore(6, 6) {
		t.Skip(err)
	}
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, r.Close()) })
	return r
}

// newNS turns off what a namespace can inherit from the machine and would change the tests' outcome.
func newNS(t testing.TB) *netns.NS {
	ns := nstest.New(t)
	for _, key := range []string{"all/src_valid_mark", "default/src_valid_mark", "lo/src_valid_mark", "all/rp_filter", "default/rp_filter"} {
		nstest.Sysctl(t, ns, "net/ipv4/conf/"+key, "0")
	}
	return ns
}

func newLab(t *testing.T, backend Backend) *lab {
	l := &lab{T: t, r: newRedirector(t, backend), node: newNS(t), pod: newNS(t)}
	nstest.Sysctl(t, l.pod, "net/ipv4/conf/all/rp_filter", "1")
	nstest.Veth(t,
		nstest.End{NS: l.node, Addrs: []string{
			v4.node + "/24", v6.node + "/64", v4.far + "/32", v6.far + "/128", v4.probe + "/32", v6.probe + "/128",
		}},
		nstest.End{NS: l.pod, Addrs: []string{v4.pod + "/24", v6.pod + "/64"}, Via: []string{v4.node, v6.node}})
	for _, port := range []int{53, 80, 81} {
		l.serve(l.node, at("", port), nil, says("node"))
		l.serve(l.pod, at("", port), nil, func(c net.Conn) string { return "app from " + host(c.RemoteAddr()) })
	}
	return l
}

func eachBackend(t *testing.T, test func(*lab)) {
	t.Parallel()
	for _, backend := range []Backend{NFTables, EBPF} {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			test(newLab(t, backend))
		})
	}
}

func (l *lab) apply(c Config) {
	l.Helper()
	expect.NoError(l, l.r.Apply(l.pod, c))
	expect.NoError(l, l.r.Verify(l.pod, c))
}

func (l *lab) state() State {
	l.Helper()
	s, err := l.r.Inspect(l.pod)
	expect.NoError(l, err)
	return s
}

func host(a net.Addr) string { return netip.MustParseAddrPort(a.String()).Addr().String() }

func says(line string) func(net.Conn) string { return func(net.Conn) string { return line } }

type control func(network, address string, raw syscall.RawConn) error

func options(list ...[3]int) control {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) {
			for _, o := range list {
				err = errors.Join(err, unix.SetsockoptInt(int(fd), o[0], o[1], o[2]))
			}
		}), err)
	}
}

var (
	reusable = options([3]int{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1})
	asProxy  = options(
		[3]int{unix.SOL_SOCKET, unix.SO_MARK, ProxyMark},
		[3]int{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1},
		[3]int{unix.SOL_SOCKET, unix.SO_REUSEADDR, 0},
		[3]int{unix.SOL_IP, unix.IP_TRANSPARENT, 1})
	asDNSProxy = options([3]int{unix.SOL_SOCKET, unix.SO_MARK, ProxyMark}, [3]int{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1})
)

// serve greets and echoes. It closes a connection first if told "bye".
func (l *lab) serve(ns *netns.NS, addr string, c control, greet func(net.Conn) string) net.Listener {
	l.Helper()
	var listener net.Listener
	nstest.Do(l, ns, func() (err error) {
		config := net.ListenConfig{Control: c}
		config.SetMultipathTCP(false)
		listener, err = config.Listen(context.Background(), "tcp", addr)
		return err
	})
	var wg sync.WaitGroup
	l.Cleanup(func() {
		_ = listener.Close()
		wg.Wait()
	})
	wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(l.Context(), func() { _ = conn.Close() })()
				lines := bufio.NewReader(conn)
				for line := greet(conn) + "\n"; line != "bye\n" && line != ""; line, _ = lines.ReadString('\n') {
					_, _ = io.WriteString(conn, line)
				}
			})
		}
	})
	return listener
}

// startProxy opens the listeners that ztunnel opens, with the same socket options.
func (l *lab) startProxy() {
	for port, name := range map[int]string{OutboundPort: "outbound", InboundPort: "inbound", HBONEPort: "hbone"} {
		l.serve(l.pod, at("", port), asProxy, func(c net.Conn) string { return name + " to " + originalDestination(c) })
	}
	l.serve(l.pod, at(v4.localhost, DNSPort), asDNSProxy, says("dns"))
	if l.state().IPv6 {
		l.serve(l.pod, at(v6.localhost, DNSPort), asDNSProxy, says("dns"))
	}
}

func originalDestination(c net.Conn) string {
	local := netip.MustParseAddrPort(c.LocalAddr().String())
	raw, _ := c.(*net.TCPConn).SyscallConn()
	level, from, to := unix.SOL_IP, 4, 8
	if local.Addr().Is6() {
		level, from, to = unix.SOL_IPV6, 8, 24
	}
	_ = raw.Control(func(fd uintptr) {
		var sockaddr [unix.SizeofSockaddrInet6]byte
		size := uint32(len(sockaddr))
		if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), unix.SO_ORIGINAL_DST,
			uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0); errno == 0 {
			ip, _ := netip.AddrFromSlice(sockaddr[from:to])
			local = netip.AddrPortFrom(ip, uint16(sockaddr[2])<<8|uint16(sockaddr[3]))
		}
	})
	return local.String()
}

// call is a connection to make. from is an address with a port, or empty.
type call struct {
	ns       *netns.NS
	from, to string
	control  control
}

type session struct {
	net.Conn
	lines    *bufio.Reader
	greeting string
}

func (c call) open(timeout time.Duration) (*session, error) {
	dialer := net.Dialer{Timeout: timeout, Control: c.control}
	if c.from != "" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.from))
	}
	s := &session{}
	err := c.ns.Do(func() (err error) {
		s.Conn, err = dialer.Dial("tcp", c.to)
		return err
	})
	if err != nil {
		return nil, err
	}
	_ = s.SetDeadline(time.Now().Add(patience))
	s.lines = bufio.NewReader(s.Conn)
	s.greeting, err = s.lines.ReadString('\n')
	s.greeting = strings.TrimSpace(s.greeting)
	return s, err
}

// reaches makes a call that must be greeted with want, and leaves it open until the test ends.
func (l *lab) reaches(c call, want string) *session {
	l.Helper()
	s, err := c.open(patience)
	if err != nil {
		l.Fatalf("to %s, want %q: %v", c.to, want, err)
	}
	l.Cleanup(func() { _ = s.Close() })
	if s.greeting != want {
		l.Errorf("from %q to %s reached %q, want %q", c.from, c.to, s.greeting, want)
	}
	l.echoes(s, 10)
	return s
}

func (l *lab) reachesNobody(c call) {
	l.Helper()
	if s, err := c.open(silence); err == nil {
		_ = s.Close()
		l.Errorf("to %s reached %q", c.to, s.greeting)
	}
}

func (l *lab) echoes(s *session, size int) {
	l.Helper()
	line := strings.Repeat("0123456789", size/10) + "\n"
	_, err := io.WriteString(s, line)
	expect.NoError(l, err)
	if got, err := s.lines.ReadString('\n'); got != line {
		l.Fatalf("%s echoed %d of %d bytes: %v", s.RemoteAddr(), len(got), len(line), err)
	}
}

// run runs an outside program in a namespace.
func run(t testing.TB, ns *netns.NS, stdin string, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(nstest.NeedProgram(t, program), args...)
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Env = append(cmd.Environ(), "XTABLES_LOCKFILE="+t.TempDir()+"/lock")
	var out []byte
	err := ns.Do(func() (err error) {
		out, err = cmd.CombinedOutput()
		return err
	})
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, args, err, out)
	}
	return string(out)
}
