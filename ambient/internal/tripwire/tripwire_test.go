package tripwire

import (
	"net"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/leaks"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func TestMain(m *testing.M) {
	nstest.Enter()
	leaks.Main(m)
}

func TestEachKindOfChangeTripsOnlyItsOwnNamespacesWire(t *testing.T) {
	lo := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
	prefix := &net.IPNet{IP: net.IPv4(10, 0, 0, 1), Mask: net.CIDRMask(32, 32)}
	for name, change := range map[string]func() error{
		"nftables": func() error {
			var conn nftables.Conn
			conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "t"})
			return conn.Flush()
		},
		"link":    func() error { return netlink.LinkSetMTU(lo, 9000) },
		"address": func() error { return netlink.AddrAdd(lo, &netlink.Addr{IPNet: prefix}) },
		"route":   func() error { return netlink.RouteAdd(&netlink.Route{LinkIndex: 1, Dst: prefix, Table: 100}) },
		"overflowing policy rules": func() (err error) {
			for rule := netlink.NewRule(); rule.Table < 200 && err == nil; {
				rule.Table++
				err = netlink.RuleAdd(rule)
			}
			return err
		},
		"tc": func() error {
			attributes := netlink.QdiscAttrs{LinkIndex: 1, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}
			return netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: attributes})
		},
	} {
		t.Run(name, func(t *testing.T) {
			ns, other := nstest.New(t), nstest.New(t)
			wire, err := New(ns, newBell(t))
			if err != nil {
				t.Fatal(err)
			}
			defer wire.Close()
			// The kernel announces lo's IPv6 address in the background.
			quiet := func(act func()) bool {
				for range 100 {
					wire.Reset()
					if act(); !wire.Tripped() {
						return true
					}
				}
				return false
			}
			if !quiet(func() { _ = other.Do(change) }) {
				t.Fatal("a change elsewhere tripped the wire")
			}
			nstest.Do(t, ns, change)
			if !wire.Tripped() {
				t.Fatal("the change went unnoticed")
			}
			if !quiet(func() {}) {
				t.Fatal("the wire cannot be reset")
			}
		})
	}
}

func TestASysctlCountsAsChangedOnlyInItsOwnNamespaceAndUntilAReset(t *testing.T) {
	const name = "ipv4/conf/lo/accept_local"
	ns := nstest.New(t)
	wire, err := New(ns, newBell(t), name)
	if err != nil {
		t.Fatal(err)
	}
	defer wire.Close()
	if nstest.Sysctl(t, nstest.New(t), "net/"+name, "1"); wire.SysctlChanged() {
		t.Error("a change elsewhere counted")
	}
	if nstest.Sysctl(t, ns, "net/"+name, "1"); !wire.SysctlChanged() {
		t.Error("the change went unnoticed")
	}
	if wire.Reset(); wire.SysctlChanged() {
		t.Error("the change outlasted a reset")
	}
}

func TestListensWantsEveryPortAndTheMark(t *testing.T) {
	ns := nstest.New(t)
	marked := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, 0x1539) })
	}}
	marked.SetMultipathTCP(false)
	var last net.Listener
	for _, address := range []string{":1001", "127.0.0.1:1002"} {
		nstest.Do(t, ns, func() (err error) {
			last, err = marked.Listen(t.Context(), "tcp", address)
			return err
		})
		defer last.Close()
	}
	nstest.Listen(t, ns, ":1003")
	wire, err := New(ns, newBell(t))
	if err != nil {
		t.Fatal(err)
	}
	defer wire.Close()
	listens := func(tcp, udp []uint16) bool { return wire.Listens(NewListeners(0x539, 0xfff, tcp, udp)) }

	if !listens([]uint16{1001, 1002}, nil) {
		t.Error("marked listeners were missed")
	}
	if listens([]uint16{1001, 1003}, nil) {
		t.Error("an unmarked listener counted")
	}
	if listens([]uint16{1004, 1001}, nil) || listens([]uint16{1003}, nil) {
		t.Error("a missing listener counted, or a reply to that question answered the next")
	}
	if listens(nil, []uint16{1002}) {
		t.Error("a TCP listener counted for UDP")
	}
	var udp net.PacketConn
	nstest.Do(t, ns, func() (err error) {
		udp, err = marked.ListenPacket(t.Context(), "udp4", "127.0.0.1:1002")
		return err
	})
	defer udp.Close()
	if seen := listens(nil, []uint16{1002}); seen != SeesUDP() {
		t.Errorf("a marked UDP socket was seen: %v, which SeesUDP contradicts", seen)
	}
	_ = last.Close()
	if listens([]uint16{1001, 1002}, nil) {
		t.Error("a closed listener counted")
	}
}
