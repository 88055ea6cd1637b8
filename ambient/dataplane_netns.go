package ambient

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/ambient/internal/tripwire"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// While nothing is announced in a pod, what the kernel changes without a word is read again after rereadAfter:
// eBPF links and legacy iptables. A full check follows after recheckAfter, in case an announcement was never made.
const rereadAfter, recheckAfter = 2 * time.Minute, 30 * time.Minute

// podNetns is a pod's network namespace, and what the data plane has put there.
type podNetns struct {
	*netns.NS
	// path is where the runtime keeps the netns, or its link under a process of the pod.
	path string
	// cni is the ADD that announced the netns, or nil if a search found it.
	cni *cniserver.Sandbox
	ips []netip.Addr

	// written is what this process last wrote into the netns, and interfaces those it had then.
	written    *redirect.Config
	interfaces string
	// wire trips on any change since checkedAt, when a full check found all well.
	wire      *tripwire.Wire
	checkedAt time.Time
	// rereadAt is when the rules were last found right, by that check or since.
	rereadAt time.Time
	// listeners are those that the check found.
	listeners *tripwire.Listeners
}

// open opens the netns that the runtime names by its path on the host.
func (d *MeshDataplane) open(call cniserver.Sandbox) (*podNetns, error) {
	if !filepath.IsAbs(call.Netns) {
		return nil, fmt.Errorf("the network namespace %q is not an absolute path", call.Netns)
	}
	onHost := filepath.Clean(call.Netns)
	path := filepath.Join(d.args.HostRoot, onHost)
	if rest, ok := strings.CutPrefix(onHost, "/proc/"); ok {
		path = filepath.Join(d.args.ProcDir, rest)
	} else if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		// The runtime's directory is mounted at NetnsDir, whatever the host calls it.
		path = filepath.Join(d.args.NetnsDir, filepath.Base(onHost))
	}
	ns, err := netns.Open(path)
	if err != nil {
		return nil, err
	}
	if ns.ID() == d.host.ID() {
		_ = ns.Close()
		return nil, fmt.Errorf("open network namespace %s: %w", path, netns.ErrHost)
	}
	return &podNetns{NS: ns, path: path, cni: &call, ips: call.IPs}, nil
}

// beginCheck precedes every look at a netns. One that gets no wire has a full check at each sweep.
func (d *MeshDataplane) beginCheck(ns *podNetns) {
	ns.checkedAt = time.Time{}
	switch {
	case ns.wire != nil:
		ns.wire.Reset()
	case ns.written != nil:
		// nftables capture depends on the first, and eBPF on the others.
		ns.wire, _ = tripwire.New(ns.NS, d.bell, "ipv4/ip_early_demux", "ipv4/conf/lo/accept_local", "ipv4/conf/lo/route_localnet", "ipv4/conf/all/src_valid_mark")
	}
}

// endCheck records that a full check found all well.
func (d *MeshDataplane) endCheck(pod meshPod) {
	ns, now := pod.netns, time.Now()
	ns.checkedAt, ns.rereadAt, ns.listeners = now, now, d.listenersFor(pod.capture)
}

// isUndisturbed reports whether an enrolled pod is sure to be as its last full check found it.
func (d *MeshDataplane) isUndisturbed(uid string, ns *podNetns) bool {
	if ns.wire == nil || time.Since(ns.checkedAt) > recheckAfter {
		return false
	}
	quiet := !ns.wire.Tripped() && !ns.wire.SysctlChanged() && ns.isMounted() && d.zds.Served(uid) == nil && ns.wire.Listens(ns.listeners)
	return quiet && d.reread(ns)
}

// reread does, when it is due, the part of a full check that the wire cannot stand in for. It reports whether all is well.
func (d *MeshDataplane) reread(ns *podNetns) bool {
	if time.Since(ns.rereadAt) <= rereadAfter {
		return true
	}
	if d.rules.VerifyRules(ns.NS, *ns.written) != nil || d.rules.SharePorts(ns.NS) != nil {
		return false
	}
	ns.rereadAt = time.Now()
	return true
}

func (ns *podNetns) hasTripped() bool { return ns.wire != nil && ns.wire.Tripped() }

// forgetRules makes missing or incomplete rules stop counting as drift.
func (ns *podNetns) forgetRules() {
	if ns.wire != nil {
		ns.wire.Close()
	}
	ns.written, ns.wire = nil, nil
}

func (ns *podNetns) close() {
	ns.forgetRules()
	_ = ns.Close()
}

// isMounted reports whether the runtime still has the netns. Holding it
// proves nothing, because the hold itself keeps it alive.
func (ns *podNetns) isMounted() bool {
	id, ok := idAt(ns.path)
	return ok && id == ns.ID()
}

// refreshIPs sets ns.ips to the candidates that the netns really has, and reports whether there are any.
func (ns *podNetns) refreshIPs(candidates []netip.Addr) bool {
	present, err := ns.Addrs()
	if err != nil {
		return false
	}
	ips := slices.DeleteFunc(slices.Clone(candidates), func(ip netip.Addr) bool { return !slices.Contains(present, ip) })
	if len(ips) > 0 {
		ns.ips = ips
	}
	return len(ips) > 0
}

// listInterfaces returns a text that differs whenever the interfaces would need other programs.
func (ns *podNetns) listInterfaces() string {
	var text strings.Builder
	_ = ns.Do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			a := link.Attrs()
			fmt.Fprintln(&text, a.Index, a.Name, a.MasterIndex, a.Flags&net.FlagUp)
		}
		return err
	})
	return text.String()
}

// isBypassed reports whether another network stack has taken over the pod's interface. gVisor
// takes its addresses away, and Kata redirects all that arrives on it to a virtual machine.
func (d *MeshDataplane) isBypassed(ns *podNetns) (bypassed bool, err error) {
	err = ns.Do(func() error {
		addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(addrs, func(a netlink.Addr) bool {
			ip, _ := netip.AddrFromSlice(a.IP)
			return slices.Contains(ns.ips, ip.Unmap())
		})
		if i < 0 {
			bypassed = len(ns.ips) > 0
			return nil
		}
		filters, err := netlink.FilterList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: addrs[i].LinkIndex}}, netlink.MakeHandle(0xffff, 0))
		bypassed = slices.ContainsFunc(filters, func(f netlink.Filter) bool {
			u32, ok := f.(*netlink.U32)
			return ok && slices.ContainsFunc(u32.Actions, isRedirect)
		})
		return err
	})
	return bypassed, unreadable("list the pod's addresses and filters", err)
}

func isRedirect(action netlink.Action) bool {
	mirred, ok := action.(*netlink.MirredAction)
	return ok && mirred.MirredAction == netlink.TCA_EGRESS_REDIR
}

func idAt(path string) (netns.ID, bool) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return netns.ID{Dev: stat.Dev, Ino: stat.Ino}, err == nil
}
