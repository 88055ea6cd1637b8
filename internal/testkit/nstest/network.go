package nstest

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/netns"
)

const patience = 30 * time.Second

// New returns a new namespace with lo up. It is closed when the test ends.
func New(t testing.TB) *netns.NS {
	t.Helper()
	ns, err := netns.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = ns.Close() })
	Do(t, ns, loUp)
	return ns
}

// Host returns the test process's own namespace, the one that Main made.
func Host(t testing.TB) *netns.NS {
	t.Helper()
	needMain(t)
	ns, err := netns.Host()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = ns.Close() })
	return ns
}

func needMain(t testing.TB) {
	t.Helper()
	if os.Getenv(insideEnv) == "" {
		t.Fatal("this package's TestMain must call nstest.Main")
	}
}

// Do runs f inside ns, and fails the test on an error.
func Do(t testing.TB, ns *netns.NS, f func() error) {
	t.Helper()
	if err := ns.Do(f); err != nil {
		t.Fatal(err)
	}
}

// Mount binds ns to a new file in dir until the test ends, and returns the file's path.
func Mount(t testing.TB, ns *netns.NS, dir string) string {
	t.Helper()
	needMain(t)
	path := filepath.Join(dir, fmt.Sprint("cni-", ns.ID().Ino))
	if err := ns.Mount(path); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = unix.Unmount(path, unix.MNT_DETACH)
		_ = os.Remove(path)
	})
	return path
}

// End is one end of a veth pair.
type End struct {
	NS    *netns.NS
	Name  string   // eth0 if empty
	Addrs []string // such as "10.0.0.2/24" and "fd00::2/64"
	Via   []string // gateways for default routes
}

// Veth joins two namespaces. The addresses, IPv6 included, are usable when it returns.
func Veth(t testing.TB, a, b End) {
	t.Helper()
	Do(t, a.NS, func() error {
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.PeerName, pair.PeerNamespace = a.name(), b.name(), netlink.NsFd(b.NS.FD())
		return netlink.LinkAdd(pair)
	})
	Do(t, a.NS, a.configure)
	Do(t, b.NS, b.configure)
	for _, e := range []End{a, b} {
		expect.Soon(t, e.name()+" to come up", func() error { return e.NS.Do(e.checkUsable) })
	}
}

func (e End) name() string {
	if e.Name == "" {
		return "eth0"
	}
	return e.Name
}

func (e End) configure() error {
	link, err := netlink.LinkByName(e.name())
	if err != nil {
		return err
	}
	// Duplicate address detection would hold back the link-local address for a second.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+e.name()+"/accept_dad", []byte("0"), 0)
	if err := netlink.LinkSetUp(link); err != nil {
		return err
	}
	for _, text := range e.Addrs {
		addr, err := netlink.ParseAddr(text)
		if err != nil {
			return err
		}
		addr.Flags = unix.IFA_F_NODAD
		if err := netlink.AddrAdd(link, addr); err != nil {
			return fmt.Errorf("add %s to %s: %w", text, e.name(), err)
		}
	}
	for _, gateway := range e.Via {
		if err := netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(gateway)}); err != nil {
			return fmt.Errorf("add a default route via %s: %w", gateway, err)
		}
	}
	return nil
}

// checkUsable fails until the kernel's background work is done: before that a link drops packets, and an IPv6 address
// has no local route.
func (e End) checkUsable() error {
	link, err := netlink.LinkByName(e.name())
	if err != nil {
		return err
	}
	if state := link.Attrs().OperState; state != netlink.OperUp {
		return fmt.Errorf("its state is %s", state)
	}
	for _, text := range e.Addrs {
		routes, err := netlink.RouteGet(netip.MustParsePrefix(text).Addr().AsSlice())
		if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_LOCAL {
			return fmt.Errorf("%s has no local route", text)
		}
	}
	return nil
}

// Sysctl sets a key such as "net/ipv4/ip_forward" inside ns.
func Sysctl(t testing.TB, ns *netns.NS, key, value string) {
	t.Helper()
	Do(t, ns, func() error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0) })
}

// Listen opens a TCP listener inside ns until the test ends.
func Listen(t testing.TB, ns *netns.NS, addr string) net.Listener {
	t.Helper()
	var l net.Listener
	Do(t, ns, func() (err error) {
		var config net.ListenConfig
		config.SetMultipathTCP(false)
		l, err = config.Listen(context.Background(), "tcp", addr)
		return err
	})
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// Dial connects from inside ns to a literal address and port.
func Dial(ctx context.Context, ns *netns.NS, network, addr string) (conn net.Conn, err error) {
	if _, err := netip.ParseAddrPort(addr); err != nil {
		return nil, err
	}
	err = ns.Do(func() (err error) {
		conn, err = (&net.Dialer{Timeout: patience}).DialContext(ctx, network, addr)
		return err
	})
	return conn, err
}
