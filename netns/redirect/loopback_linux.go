package redirect

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// loopbackSettings let lo accept packets that were meant for the wire, and those rewritten to 127.0.0.1. The eBPF
// backend needs them. The numbers are IPV4_DEVCONF_* from linux/ip.h.
var loopbackSettings = map[string]int{"accept_local": 23, "route_localnet": 26}

// wasOn is a route in our table that has no effect. It records that a setting was on before capture.
func wasOn(number int) *netlink.Route {
	return &netlink.Route{Table: ownTable, Type: unix.RTN_THROW, Dst: netlink.NewIPNet(net.IPv4(0, 0, 0, byte(number)))}
}

func openLoopback(rt *netlink.Handle, first bool) error {
	for name, number := range loopbackSettings {
		if first && sysctl("ipv4/conf/lo/"+name) == "1" {
			if err := rt.RouteReplace(wasOn(number)); err != nil {
				return fmt.Errorf("record that %s is on: %w", name, err)
			}
		} else if err := setLoopback(number, 1); err != nil {
			return fmt.Errorf("turn on %s on lo: %w", name, err)
		}
	}
	return nil
}

func restoreLoopback(rt *netlink.Handle) error {
	for name, number := range loopbackSettings {
		err := rt.RouteDel(wasOn(number))
		if errors.Is(err, unix.ESRCH) {
			err = setLoopback(number, 0)
		}
		if err != nil {
			return fmt.Errorf("restore %s on lo: %w", name, err)
		}
	}
	return nil
}

// setLoopback uses netlink, since a container's /proc/sys is read-only.
func setLoopback(number int, value uint32) error {
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = loopbackIndex
	families := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	families.AddRtAttr(unix.AF_INET, nil).AddRtAttr(unix.IFLA_INET_CONF, nil).AddRtAttr(number, native32(value))
	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	request.AddData(link)
	request.AddData(families)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
