package redirect

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// HostConfig says how the node's own connections to captured pods are told apart.
type HostConfig struct {
	// The source addresses that those connections get. A family without one is left alone.
	ProbeIPv4, ProbeIPv6 netip.Addr
	// KubeletUID, if set, limits this to the sockets of one user.
	KubeletUID *uint32
	// Ports, if set, limits this to some ports of each pod. It is called from Host's methods, and
	// must give the same for a UID for as long as the pod has an address.
	Ports func(uid string) []uint16
	// ProcDir, if set, is the node's /proc. A caller that runs in a pod can then limit this to sockets that belong to no pod.
	ProcDir string
	// BranchENI adds the policy rules that pods with AWS security groups need. It does nothing on other nodes.
	BranchENI bool
}

// Host keeps the node's probe rules. They give TCP from a local socket to a captured pod the probe address as its
// source, which the pod's rules exempt. Each address is stored with its pod's UID. Every change is one transaction
// that touches only what differs, so no probe is lost. Methods may be called concurrently.
type Host struct {
	ns     *netns.NS
	config HostConfig
	// pods is nil for the reason in blind.
	pods  *podCgroup
	blind error

	mu sync.Mutex
	// conn stays open, because closing it would make the next transaction wait for an RCU grace period.
	conn *nft.Conn
	// written is what the sets held after the last transaction on conn.
	written owners
	// seen is the ruleset's version at the last update that read it, and seenAt is when it first was.
	// settled says that this update began too long after that to have met the version's own commit.
	seen    nft.Version
	seenAt  time.Time
	settled bool
}

// commitTime is far more than a commit takes from advancing the version to showing its rules.
const commitTime = time.Second

// NewHost changes nothing yet. ns must stay open until Close.
func NewHost(ns *netns.NS, config HostConfig) (*Host, error) {
	if err := validProbes(config.ProbeIPv4, config.ProbeIPv6); err != nil {
		return nil, err
	}
	h := &Host{ns: ns, config: config, blind: errors.New("the node's /proc was not given")}
	if config.ProcDir != "" {
		h.pods, h.blind = findPodCgroup(ns, config.ProcDir)
	}
	return h, nil
}

// TellsPodsApart returns nil if hostNetwork pods do not get the probe address, and else says why they do.
func (h *Host) TellsPodsApart() error { return h.blind }

// Close releases what h holds. The rules stay.
func (h *Host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pods != nil {
		_ = h.pods.view.Close() // It was only read.
	}
	return h.hangUp()
}

func (h *Host) hangUp() error {
	if h.conn == nil {
		return nil
	}
	defer func() { h.conn, h.written = nil, nil }()
	return h.conn.Close()
}

// owners maps an address to the UID of its pod.
type owners map[netip.Addr]string

// Add makes ips the addresses of a pod, and takes them from any earlier owner.
func (h *Host) Add(uid string, ips []netip.Addr) error {
	if h.addNew(uid, ips) {
		return nil
	}
	_, err := h.update(func(o owners) error {
		o.release(uid)
		return h.claim(o, uid, ips)
	})
	return err
}

// addNew adds a new pod with unused addresses, and otherwise reports false. It reads nothing back, which on a full node
// is most of an update's cost, and CNI ADD waits for it.
func (h *Host) addNew(uid string, ips []netip.Addr) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	added := owners{}
	if h.written == nil || h.claim(added, uid, ips) != nil {
		return false
	}
	for ip, owner := range h.written {
		if owner == uid || added[ip] != "" {
			return false
		}
	}
	var b nft.Batch
	for ip := range added {
		b.AddElement(hostTableID, probeSet(ip), ip, uid)
	}
	for port := range h.portsOf(added) {
		b.AddPort(hostTableID, portSet(port.Addr()), port)
	}
	if h.conn.Commit(&b) != nil {
		_ = h.hangUp()
		return false
	}
	maps.Copy(h.written, added)
	return true
}

// Delete removes the addresses that still belong to a pod.
func (h *Host) Delete(uid string) error {
	_, err := h.update(func(o owners) error {
		o.release(uid)
		return nil
	})
	return err
}

// Sync makes the rules right and the addresses exactly those of pods, which is keyed by UID. An address that two pods
// list stays with the one that has it. Sync reports whether it changed anything.
func (h *Host) Sync(pods map[string][]netip.Addr) (repaired bool, err error) {
	return h.update(func(o owners) error {
		before := maps.Clone(o)
		clear(o)
		for _, uid := range slices.Sorted(maps.Keys(pods)) {
			if err := h.claim(o, uid, pods[uid]); err != nil {
				return err
			}
		}
		for ip, uid := range before {
			if o[ip] != "" && slices.Contains(pods[uid], ip) {
				o[ip] = uid
			}
		}
		return nil
	})
}

func (o owners) release(uid string) {
	maps.DeleteFunc(o, func(_ netip.Addr, owner string) bool { return owner == uid })
}

func (h *Host) claim(o owners, uid string, ips []netip.Addr) error {
	if uid == "" || len(uid) > nft.MaxComment {
		return fmt.Errorf("pod UID %.40q must have 1 to %d bytes", uid, nft.MaxComment)
	}
	for _, ip := range ips {
		ip = ip.Unmap().WithZone("")
		if !ip.IsValid() {
			return fmt.Errorf("pod %q has an empty address", uid)
		}
		if ip.Is4() && h.config.ProbeIPv4.IsValid() || ip.Is6() && h.config.ProbeIPv6.IsValid() {
			o[ip] = uid
		}
	}
	return nil
}

// locked runs f inside the node's namespace, with h.conn open.
func (h *Host) locked(doing string, f func() error) (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.conn == nil {
		h.conn, err = nft.Dial(h.ns)
	}
	if err == nil {
		err = h.ns.Do(func() error { return h.pods.inView(f) })
	}
	if err != nil {
		_ = h.hangUp()
		return fmt.Errorf("%s: %w", doing, err)
	}
	return nil
}

func (h *Host) update(edit func(owners) error) (changed bool, err error) {
	err = h.locked("update the node's probe rules", func() error {
		version, err := h.conn.Version()
		if err != nil || h.isAsWritten(version, edit) {
			return err
		}
		if version != h.seen {
			h.seen, h.seenAt = version, time.Now()
		}
		h.settled = time.Since(h.seenAt) > commitTime
		chains, err := h.conn.Chains(hostTableID.Family)
		if err != nil {
			return err
		}
		difference, err := h.conn.Compare(hostTable(h.config, h.pods), chains)
		if err != nil {
			return err
		}
		have := owners{}
		if err := errors.Join(h.conn.Elements(hostTableID, probeSet4, have), h.conn.Elements(hostTableID, probeSet6, have)); err != nil {
			return err
		}
		want := maps.Clone(have)
		if err := edit(want); err != nil {
			return err
		}
		if difference.Fresh {
			clear(have)
		}
		var b nft.Batch
		b.Repair(difference)
		for ip, uid := range have {
			if next, ok := want[ip]; !ok || next != uid {
				b.DeleteElement(hostTableID, probeSet(ip), ip)
			}
		}
		for ip, uid := range want {
			if last, ok := have[ip]; !ok || last != uid {
				b.AddElement(hostTableID, probeSet(ip), ip, uid)
			}
		}
		if err := h.updatePorts(&b, want, difference.Fresh); err != nil {
			return err
		}
		if err := h.conn.Commit(&b); err != nil {
			return err
		}
		h.written = want
		if h.config.BranchENI && mayHaveBranchENIs() {
			// Each new pod may need policy rules too.
			h.written = nil
			changed, err = syncBranchRules(want)
		}
		changed = changed || !b.Empty()
		return err
	})
	return changed, err
}

// isAsWritten reports whether an update has nothing to do: no transaction has followed the last, and edit changes nothing.
func (h *Host) isAsWritten(version nft.Version, edit func(owners) error) bool {
	if h.written == nil || !h.settled || version != h.seen || version.Namespace == 0 || h.config.BranchENI && mayHaveBranchENIs() {
		return false
	}
	want := maps.Clone(h.written)
	return edit(want) == nil && maps.Equal(want, h.written)
}

func (h *Host) portsOf(o owners) map[netip.AddrPort]bool {
	if h.config.Ports == nil {
		return nil
	}
	ports := map[netip.AddrPort]bool{}
	for ip, uid := range o {
		for _, port := range h.config.Ports(uid) {
			ports[netip.AddrPortFrom(ip, port)] = true
		}
	}
	return ports
}

// updatePorts adds to b what makes the sets of ports those of o. fresh says that b makes the sets anew.
func (h *Host) updatePorts(b *nft.Batch, o owners, fresh bool) error {
	have, want := map[netip.AddrPort]bool{}, h.portsOf(o)
	if !fresh {
		if err := errors.Join(h.conn.Ports(hostTableID, portSet4, have), h.conn.Ports(hostTableID, portSet6, have)); err != nil {
			return err
		}
	}
	for port := range have {
		if !want[port] {
			b.DeletePort(hostTableID, portSet(port.Addr()), port)
		}
	}
	for port := range want {
		if !have[port] {
			b.AddPort(hostTableID, portSet(port.Addr()), port)
		}
	}
	return nil
}

// Remove deletes our rules and addresses from the node.
func (h *Host) Remove() error {
	return h.locked("remove the node's probe rules", func() error {
		var b nft.Batch
		b.DeleteTable(hostTableID)
		h.written = nil
		if err := h.conn.Commit(&b); err != nil {
			return err
		}
		_, err := syncBranchRules(nil)
		return err
	})
}

// RemoveIstio deletes istio-cni's probe rules and sets. Call it after the first Sync. Legacy iptables rules stay, with
// their sets emptied.
func (h *Host) RemoveIstio() error {
	return h.locked("remove istio-cni's probe rules", func() error {
		chains, err := h.conn.Chains(unix.NFPROTO_UNSPEC)
		if err != nil {
			return err
		}
		var b nft.Batch
		for _, table := range istioTables(chains) {
			b.DeleteTable(table)
		}
		if err := deleteChains(h.conn, &b, chains, istioHostChain); err != nil {
			return err
		}
		if err := h.conn.Commit(&b); err != nil {
			return err
		}
		return errors.Join(destroyIstioSets(), deleteIstioBranchRules())
	})
}

func destroyIstioSets() error {
	legacy, _ := hasLegacyChain("nat", istioHostChain)
	// A deleted rule holds its set until the kernel has freed it, in the background.
	deadline := time.Now().Add(5 * time.Second)
	for _, name := range []string{"istio-inpod-probes-v4", "istio-inpod-probes-v6"} {
		err := netlink.IpsetDestroy(name)
		for !legacy && errors.Is(err, nl.IPSetError(nl.IPSET_ERR_BUSY)) && time.Now().Before(deadline) {
			time.Sleep(10 * time.Millisecond)
			err = netlink.IpsetDestroy(name)
		}
		// A kernel without ipset answers EINVAL.
		if err == nil || absent(err) || errors.Is(err, unix.EINVAL) {
			continue
		}
		if !legacy {
			return fmt.Errorf("destroy the ipset %s: %w", name, err)
		}
		// The old rule must stop matching addresses that go to pods outside the mesh later.
		if err := netlink.IpsetFlush(name); err != nil {
			return fmt.Errorf("empty the ipset %s: %w", name, err)
		}
	}
	return nil
}
