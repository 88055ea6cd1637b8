package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// Inbound is a CONNECT request to a local workload.
type Inbound struct {
	Workload *Workload
	// Local is the address at which the tunnel arrived. On an application's port, it may reach only that.
	Local     netip.AddrPort
	Authority string
	// ForwardedHost is the host in the forwarded header. It only names the
	// service in telemetry.
	ForwardedHost string
}

// Target is what an inbound connection reaches.
type Target struct {
	// Address is the pod's address and the final port, which policy applies to.
	Address netip.AddrPort
	// Dial is where to connect: Address, or its port on loopback. A connection
	// to loopback cannot keep the peer's address as its source.
	Dial netip.AddrPort
	// Proxy asks for a PROXY protocol header whose destination is ProxyDestination.
	Proxy            bool
	ProxyDestination netip.AddrPort
	// Service is the service that the client most likely addressed, or nil.
	Service *Service
}

// Status returns the HTTP status for an error from Accept or Verdict.Err.
func Status(err error) int {
	_, denied := errors.AsType[*Denial](err)
	switch {
	case err == nil:
		return 200
	case errors.Is(err, ErrBadAuthority), errors.Is(err, ErrWrongDestination), errors.Is(err, ErrWrongPort):
		return 400
	case denied:
		return 401
	}
	return 503
}

// Accept decides what a CONNECT request may dial. The caller must still Authorize it.
func (s *Snapshot) Accept(opts Options, c Inbound) (Target, error) {
	w, local := c.Workload, plain(c.Local.Addr())
	hostname, asked, err := parseAuthority(c.Authority)
	if err != nil {
		return Target{}, err
	}
	// A client that does not know this pod may have come by NAT, and asks for whatever it has reached.
	if asked.Addr().IsUnspecified() && c.Local.Port() != wellknown.HBONEPort {
		asked = plainPort(c.Local)
	}
	var t Target
	port := asked.Port()
	if hostname != "" {
		t.Service = s.ServiceNamed(hostname, w.Namespace, "", nil)
		if t.Service == nil {
			return Target{}, fmt.Errorf("%q: %w", hostname, ErrUnknownService)
		}
		port = t.Service.TargetPort(w, port)
		if port == 0 {
			return Target{}, fmt.Errorf("%s: %w", c.Authority, ErrUnknownPort)
		}
	} else if asked.Addr() != local && w.AppTunnel == nil && !s.isWaypointFor(asked.Addr(), w, local) {
		return Target{}, fmt.Errorf("%s at %s: %w", asked, local, ErrWrongDestination)
	}
	final := port
	if w.AppTunnel != nil && w.AppTunnel.Port != 0 {
		final = w.AppTunnel.Port
	}
	if opts.proxyPort(port) || opts.proxyPort(final) {
		return Target{}, fmt.Errorf("%s: %w", c.Authority, ErrProxyPort)
	}
	if arrival := c.Local.Port(); arrival != wellknown.HBONEPort && arrival != final {
		return Target{}, fmt.Errorf("%s by port %d: %w", c.Authority, arrival, ErrWrongPort)
	}
	t.Address = netip.AddrPortFrom(local, final)
	t.Dial = t.Address

	if w.AppTunnel != nil {
		if hostname != "" {
			vip := t.Service.preferredVIP(w.Network)
			if !vip.IsValid() {
				return Target{}, fmt.Errorf("service %s: %w", hostname, ErrNoAddress)
			}
			asked = netip.AddrPortFrom(vip, asked.Port())
		}
		if w.AppTunnel.Proxy {
			t.Proxy, t.ProxyDestination = true, asked
			if !opts.AppTunnelFromPodIP {
				t.Dial = netip.AddrPortFrom(loopbackLike(local), final)
			}
		}
	}
	if t.Service == nil {
		t.Service = s.likelyService(w, final, c.ForwardedHost)
	}
	return t, nil
}

// AcceptPlaintext decides what a captured plaintext connection may dial. The
// caller must still Authorize it.
func (s *Snapshot) AcceptPlaintext(opts Options, w *Workload, dst netip.AddrPort) (Target, error) {
	dst = plainPort(dst)
	if opts.proxyPort(dst.Port()) {
		return Target{}, fmt.Errorf("%s: %w", dst, ErrProxyPort)
	}
	return Target{Address: dst, Dial: dst, Service: s.likelyService(w, dst.Port(), "")}, nil
}

// parseAuthority returns a port with either a hostname or an address.
func parseAuthority(authority string) (hostname string, address netip.AddrPort, err error) {
	if address, err = netip.ParseAddrPort(authority); err == nil && address.Port() != 0 {
		return "", plainPort(address), nil
	}
	hostname, digits, _ := strings.Cut(authority, ":")
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 || hostname == "" || strings.ContainsAny(hostname, "[]/@ ") {
		return "", netip.AddrPort{}, fmt.Errorf("%.300q: %w", authority, ErrBadAuthority)
	}
	return hostname, netip.AddrPortFrom(netip.Addr{}, uint16(port)), nil
}

func (s *Snapshot) isWaypointFor(ip netip.Addr, w *Workload, local netip.Addr) bool {
	is := func(g *Gateway) bool { return g != nil && s.isInstance(g, w, local) }
	svc, behind := s.Lookup(w.Network, ip, "")
	return behind != nil && is(behind.Waypoint) ||
		svc != nil && (is(svc.Waypoint) || slices.ContainsFunc(svc.waypoints, is))
}

// likelyService returns w's service with that hostname, else its first that
// targets the port.
func (s *Snapshot) likelyService(w *Workload, port uint16, hostname string) (first *Service) {
	for _, m := range w.Services {
		svc := s.Service(m.Service)
		switch {
		case svc == nil:
		case svc.Hostname == hostname:
			return svc
		case first == nil && slices.ContainsFunc(svc.Ports, func(p Port) bool { return svc.TargetPort(w, p.Service) == port }):
			first = svc
		}
	}
	return first
}

// preferredVIP prefers the given network, and there IPv4.
func (s *Service) preferredVIP(network string) (best netip.Addr) {
	bestRank := -1
	for _, vip := range s.VIPs {
		rank := 0
		if vip.Network == network && vip.Prefix.Addr().Is4() {
			rank = 2
		} else if vip.Network == network {
			rank = 1
		}
		if rank > bestRank {
			best, bestRank = vip.Prefix.Addr(), rank
		}
	}
	return best
}

func loopbackLike(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
