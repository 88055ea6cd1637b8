package proxy

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// Where NetworkPolicies name ports, a tunnel goes to the application's own, so that the CNI judges that:
//
//  1. The near proxy marks its SYN, by class and source port.
//  2. Capture gives it to the far proxy as plaintext, which sees the mark and sends a greeting.
//  3. Only then does the near proxy start TLS. So if the pod has just left the mesh, or its proxy is another,
//     the application gets no byte. The near proxy then tries port 15008.
//
// Such a tunnel reaches no other port.

const (
	greeting     = "ambientd\x00\x01"
	greetingWait = 3 * time.Second
	// declinedFor is how long port 15008 stands in for a port that gave no greeting.
	declinedFor = time.Minute
)

var errNoGreeting = errors.New("no proxy takes tunnels on the application's port")

func setClass(fd, domain, class int) error {
	if domain == unix.AF_INET6 {
		return sock.SetOption(fd, unix.SOL_IPV6, unix.IPV6_TCLASS, class)
	}
	return sock.SetOption(fd, unix.SOL_IP, unix.IP_TOS, class)
}

// isTunnel reports whether a socket from the plaintext listener was opened by a marked SYN.
func isTunnel(fd int, client netip.AddrPort) bool {
	if client.Port() < wellknown.FirstTunnelPort {
		return false
	}
	var syn [512]byte
	size := uint32(len(syn))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_TCP, unix.TCP_SAVED_SYN, uintptr(unsafe.Pointer(&syn)), uintptr(unsafe.Pointer(&size)), 0)
	return errno == 0 && wellknown.OpensTunnel(client.Port(), nfqueue.Class(syn[:size]))
}

// onAppPort reports whether a tunnel is on another port than that of HBONE. One to a waypoint never is.
func (s *linkState) onAppPort() bool {
	if s.Server {
		return s.Local.Port() != wellknown.HBONEPort
	}
	return s.Key.AppPort
}

// greet exchanges the greeting.
func greet(ctx context.Context, file *os.File, server bool) error {
	if server {
		_, err := io.WriteString(file, greeting)
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, greetingWait)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })
	var got [len(greeting)]byte
	for read := 0; read < len(got); {
		n, err := file.Read(got[read:])
		if read += n; err != nil || string(got[:read]) != greeting[:read] {
			return errNoGreeting
		}
	}
	if !stop() {
		return errNoGreeting
	}
	return nil
}

// choosePort settles which port a route's tunnel goes to.
func (o *outbound) choosePort() (onAppPort bool) {
	r, sh := &o.route, o.shard
	if r.Protocol != mesh.HBONE || r.Waypoint {
		return false
	}
	own := netip.AddrPortFrom(r.NextHop.Addr(), r.TargetPort)
	// When a policy goes, the CNI may take a moment to open port 15008.
	lingers := sh.pod.proxy.changes.guards.wentByPort(o.source, r.Workload) && !mesh.WantsHBONEPort(o.source, r.Workload)
	onAppPort = r.OnAppPort() || lingers && mesh.MayUseAppPort(o.source, r.Workload, r.TargetPort)
	o.standsIn = onAppPort && sh.Now() < sh.declined[own]
	onAppPort = onAppPort && !o.standsIn
	r.NextHop = netip.AddrPortFrom(own.Addr(), wellknown.HBONEPort)
	if onAppPort {
		r.NextHop = own
	}
	return onAppPort
}

// decline has port 15008 stand in for an address. The CNI has just let a connection to it through, so that opens nothing.
func (sh *shard) decline(address netip.AddrPort) {
	if sh.declined == nil || len(sh.declined) == maxCounted {
		sh.declined = map[netip.AddrPort]time.Duration{}
	}
	sh.declined[address] = sh.Now() + declinedFor
}
