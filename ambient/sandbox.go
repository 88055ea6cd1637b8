package ambient

import (
	"context"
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

// retirement is a sandbox that the runtime has said is over. Its namespace can
// linger with the pod's address, so a search refuses it. That is only for
// lingerLimit, because the kernel reuses the IDs of namespaces.
type retirement struct {
	id   netns.ID
	path string
	at   time.Time
}

const lingerLimit = time.Minute

var (
	errNeedsSearch = errors.New("the pod's network namespace must be searched for")
	errNotFound    = errors.New("no network namespace on this node has the pod's address")
)

// sandbox is a pod's network namespace, and what is known to be in it.
type sandbox struct {
	ns *netns.NS
	// path is where the runtime keeps ns, or its link under a process of the pod.
	path string
	// cni is the ADD that announced the sandbox, or nil if a search found it.
	cni *cniserver.Sandbox
	ips []netip.Addr

	// fresh is true while ADD runs: no container has started, so nothing can be broken.
	fresh bool
	// clean says that a non-member's namespace was seen to hold no rules.
	clean bool
	// applied is what this process last wrote into the namespace, and interfaces those it had then.
	applied    *redirect.Config
	interfaces string
	// legacy says that istio-cni's legacy iptables rules are in the namespace.
	legacy bool
	// unsurveyed says that connections may predate the rules; plaintext counts those that do.
	unsurveyed bool
	plaintext  int

	// wire trips on any change since checkedAt, when a full check found all well.
	wire      *tripwire.Wire
	checkedAt time.Time

	// suspect is drift that was first seen at suspectAt and has not been repaired.
	suspect   *drift
	suspectAt time.Time
	// reopened counts attempts in a row to get listeners; the next is due at reopenDue.
	reopened  int
	reopenDue time.Time
}

// openSandbox opens the namespace that the runtime names by its path on the host.
func (h *K8sHandlers) openSandbox(call cniserver.Sandbox) (*sandbox, error) {
	if !filepath.IsAbs(call.Netns) {
		return nil, fmt.Errorf("the network namespace %q is not an absolute path", call.Netns)
	}
	onHost := filepath.Clean(call.Netns)
	path := filepath.Join(h.args.HostRoot, onHost)
	if rest, ok := strings.CutPrefix(onHost, "/proc/"); ok {
		path = filepath.Join(h.args.ProcDir, rest)
	} else if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		// The runtime's directory is mounted at NetnsDir, whatever the host calls it.
		path = filepath.Join(h.args.NetnsDir, filepath.Base(onHost))
	}
	ns, err := netns.Open(path)
	if err != nil {
		return nil, err
	}
	if ns.ID() == h.dataplane.host.ID() {
		_ = ns.Close()
		return nil, fmt.Errorf("open network namespace %s: %w", path, netns.ErrHost)
	}
	return &sandbox{ns: ns, path: path, cni: &call, ips: call.IPs}, nil
}

// locate makes p.sandbox the pod's present sandbox, or nil if it has none. The
// first call may return errNeedsSearch; the second brings the search's result.
func (h *K8sHandlers) locate(ctx context.Context, p *podRecord, found *searchResult) error {
	held := p.sandbox
	if held != nil && (held.fresh || held.isMounted() && held.refreshIPs(searchIPs(p))) {
		return nil
	}
	if len(searchIPs(p)) > 0 {
		if found == nil {
			return errNeedsSearch
		}
		if next := found.take(p.uid); next != nil && h.adoptFound(ctx, p, next) {
			return nil
		}
		if found.err != nil && (p.decision.Member || p.captured) {
			return found.err
		}
	}
	// The runtime's word stands even without the address, which a pod that
	// runs a virtual machine moves off its interface.
	if held != nil && (held.cni == nil || !held.isMounted()) {
		h.endSandbox(ctx, p)
	}
	return nil
}

// adoptFound makes next the pod's sandbox, unless it has ended or is another
// pod's: the address in a pod's status can be stale, and given out again.
func (h *K8sHandlers) adoptFound(ctx context.Context, p *podRecord, next *sandbox) bool {
	id := next.ns.ID()
	if held := p.sandbox; held != nil && held.ns.ID() == id {
		held.path = next.path
		held.refreshIPs(searchIPs(p))
		_ = next.ns.Close()
		return true
	}
	lingers := id == p.retired.id && next.path == p.retired.path && time.Since(p.retired.at) < lingerLimit
	if lingers || id == h.dataplane.host.ID() || !h.claimIfFree(id, p.uid) {
		_ = next.ns.Close()
		return false
	}
	h.endSandbox(ctx, p)
	p.sandbox = next
	next.refreshIPs(searchIPs(p))
	return true
}

// adoptAnnounced makes next the pod's sandbox on the runtime's word, which
// outranks any search. It may let go of the pod's lock for a while.
func (h *K8sHandlers) adoptAnnounced(ctx context.Context, p *podRecord, next *sandbox) {
	id := next.ns.ID()
	h.mu.Lock()
	rival := h.records[h.owners[id]]
	h.owners[id] = p.uid
	h.mu.Unlock()
	if rival != nil && rival != p {
		// The other pod must be done with this namespace before we look into it.
		// Two pods can each hold the other's, so their locks are never held together.
		p.unlock()
		eachPod([]*podRecord{rival}, func(rival *podRecord) {
			if rival.sandbox != nil && rival.sandbox.ns.ID() == id {
				h.endSandbox(ctx, rival)
			}
		})
		h.dirty.Add(rival.uid)
		p.lock()
	}
	if held := p.sandbox; held != nil && held.ns.ID() == id {
		held.close()
	} else {
		h.endSandbox(ctx, p)
	}
	p.sandbox, p.awaitsAdd = next, false
}

// endSandbox lets go of the pod's namespace, here and in the proxy.
func (h *K8sHandlers) endSandbox(ctx context.Context, p *podRecord) {
	if p.sandbox != nil {
		h.release(ctx, p.uid)
		h.dropSandbox(p)
		p.hadSandbox = true
	}
}

func (h *K8sHandlers) dropSandbox(p *podRecord) {
	if p.sandbox == nil {
		return
	}
	h.mu.Lock()
	if id := p.sandbox.ns.ID(); h.owners[id] == p.uid {
		delete(h.owners, id)
	}
	h.mu.Unlock()
	if p.sandbox.cni == nil && p.sandbox.applied != nil {
		h.abandoned.Add(1)
	}
	p.sandbox.close()
	p.sandbox = nil
}

// release needs no retry: both tables forget the pod at once, and the sweep and
// the next snapshot bring the kernel and the proxy into line with them.
func (h *K8sHandlers) release(ctx context.Context, uid string) {
	if err := h.dataplane.releasePod(ctx, uid); err != nil {
		h.log.Warn("releasing a pod is incomplete", "uid", uid, "error", err)
	}
}

func (h *K8sHandlers) claimIfFree(id netns.ID, uid string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.owners[id] != "" {
		return false
	}
	h.owners[id] = uid
	return true
}

// isMounted reports whether the runtime still has the namespace. Holding it
// proves nothing, because the hold itself keeps it alive.
func (s *sandbox) isMounted() bool {
	id, ok := idAt(s.path)
	return ok && id == s.ns.ID()
}

// refreshIPs sets s.ips to the candidates that the namespace really has, and reports whether there are any.
func (s *sandbox) refreshIPs(candidates []netip.Addr) bool {
	present, err := s.ns.Addrs()
	if err != nil {
		return false
	}
	ips := slices.DeleteFunc(candidates, func(ip netip.Addr) bool { return !slices.Contains(present, ip) })
	if len(ips) > 0 {
		s.ips = ips
	}
	return len(ips) > 0
}

// listInterfaces returns a text that differs whenever the interfaces would need other programs.
func (s *sandbox) listInterfaces() string {
	var text strings.Builder
	_ = s.ns.Do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			a := link.Attrs()
			fmt.Fprintln(&text, a.Index, a.Name, a.MasterIndex, a.Flags&net.FlagUp)
		}
		return err
	})
	return text.String()
}

// searchIPs returns the addresses that the API and the runtime give for a pod.
func searchIPs(p *podRecord) []netip.Addr {
	ips := statusIPs(p.object.Load())
	if p.sandbox != nil && p.sandbox.cni != nil {
		ips = append(ips, p.sandbox.cni.IPs...)
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	return slices.Compact(ips)
}

func idAt(path string) (netns.ID, bool) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return netns.ID{Dev: stat.Dev, Ino: stat.Ino}, err == nil
}
