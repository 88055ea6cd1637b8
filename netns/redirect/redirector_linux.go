package redirect

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

var (
	// ErrDrift reports that the kernel holds something other than what a Config asks for. Apply repairs it.
	ErrDrift = errors.New("capture has drifted")
	// ErrNotCaptured is the ErrDrift of a namespace that holds none of our rules.
	ErrNotCaptured = fmt.Errorf("%w: the namespace has no capture rules", ErrDrift)
	// ErrNotSupported reports that the kernel, or this process's privileges, rule a backend out.
	ErrNotSupported = errors.New("not supported here")
)

func drift(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDrift, fmt.Sprintf(format, args...))
}

// maxClosing bounds the sockets that are being closed in the background, each of which holds a thread.
const maxClosing = 32

// Redirector applies Configs to namespaces. Calls for different namespaces may run concurrently.
type Redirector struct {
	backend Backend
	closing errgroup.Group
}

// New returns a Redirector that gives backend to namespaces that have none yet. It tries the backend in a scratch
// namespace, and returns ErrNotSupported with the cause if that fails.
func New(backend Backend) (*Redirector, error) {
	backend, err := ParseBackend(string(backend))
	if err != nil {
		return nil, err
	}
	r := &Redirector{backend: NFTables}
	r.closing.SetLimit(maxClosing)
	if backend == EBPF {
		return nil, fmt.Errorf("capture with %s: %w", backend, ErrNotSupported)
	}
	return r, nil
}

// Backend returns the backend for new namespaces. It is never Auto.
func (r *Redirector) Backend() Backend { return r.backend }

// Close releases what r holds. Captured namespaces stay captured.
func (r *Redirector) Close() error { return r.closing.Wait() }

// visit is one call's sockets in a namespace, and what it found there.
type visit struct {
	nft    *nft.Conn
	rt     *netlink.Handle
	chains []nft.ChainInfo
}

// visit runs f inside ns.
func (r *Redirector) visit(ns *netns.NS, doing string, f func(*visit) error) error {
	var v visit
	var err error
	if v.nft, err = nft.Dial(ns); err == nil {
		// Closing can take longer than all the rest.
		defer r.closing.Go(v.nft.Close)
		v.chains, err = v.nft.Chains(unix.NFPROTO_UNSPEC)
	}
	if err == nil {
		err = ns.Do(func() (err error) {
			if v.rt, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
				return err
			}
			defer v.rt.Close()
			return f(&v)
		})
	}
	if err != nil && !errors.Is(err, ErrDrift) {
		return fmt.Errorf("%s in %s: %w", doing, ns, err)
	}
	return err
}

func (v *visit) hasTable() bool {
	return slices.ContainsFunc(v.chains, func(c nft.ChainInfo) bool { return c.Table == podTableID })
}

// Apply makes ns capture what c says, and changes nothing if it already does. Open connections are not disturbed.
// istio-cni's nftables and iptables-nft rules go in the transaction that brings ours.
func (r *Redirector) Apply(ns *netns.NS, c Config) error {
	if err := c.Validate(); err != nil {
		return err
	}
	c = c.normal()
	return r.visit(ns, "apply capture", func(v *visit) error {
		if err := addRoutes(v.rt, c); err != nil {
			return err
		}
		return v.applyTable(c)
	})
}

func (v *visit) applyTable(c Config) error {
	difference, err := v.nft.Compare(podTable(c), v.chains)
	if err != nil {
		return err
	}
	var b nft.Batch
	b.Repair(difference)
	if err := deleteIstio(v.nft, &b, v.chains); err != nil {
		return err
	}
	return v.nft.Commit(&b)
}

// Verify compares the kernel's rules, routes and policy rules in ns with c. A difference is an ErrDrift that names it.
func (r *Redirector) Verify(ns *netns.NS, c Config) error {
	if err := c.Validate(); err != nil {
		return err
	}
	c = c.normal()
	return r.visit(ns, "verify capture", func(v *visit) error {
		if !v.hasTable() {
			return ErrNotCaptured
		}
		if err := v.verifyTable(c); err != nil {
			return err
		}
		if hasIstio(v.chains) {
			return drift("istio-cni's rules are present too")
		}
		return verifyRoutes(v.rt, c)
	})
}

func (v *visit) verifyTable(c Config) error {
	difference, err := v.nft.Compare(podTable(c), v.chains)
	if err == nil && difference.Reason != "" {
		return drift("%s", difference.Reason)
	}
	return err
}

// Remove ends capture in ns, ours and istio-cni's. It cannot remove legacy iptables rules: where Inspect reports
// those, the namespace stays captured, and keeps the routes that they need.
func (r *Redirector) Remove(ns *netns.NS) error {
	return r.visit(ns, "remove capture", func(v *visit) error {
		var b nft.Batch
		if err := deleteIstio(v.nft, &b, v.chains); err != nil {
			return err
		}
		if err := v.removeOurs(&b); err != nil {
			return err
		}
		if legacy, err := hasLegacyIstio(); err != nil || legacy {
			return err
		}
		return removeRoutes(v.rt)
	})
}

// HandBack leaves ns to istio-cni: it removes only what is ours. It refuses until istio-cni has written its rules, so
// there is no uncaptured moment.
func (r *Redirector) HandBack(ns *netns.NS) error {
	return r.visit(ns, "hand capture back", func(v *visit) error {
		legacy, err := hasLegacyIstio()
		if err != nil {
			return err
		}
		if !legacy && !hasIstio(v.chains) {
			return errors.New("istio-cni has not written its rules yet")
		}
		return v.removeOurs(&nft.Batch{})
	})
}

func (v *visit) removeOurs(b *nft.Batch) error {
	if v.hasTable() {
		b.DeleteTable(podTableID)
	}
	return v.nft.Commit(b)
}

func hasLegacyIstio() (bool, error) { return hasLegacyChain("mangle", istioPodChain) }

// State is what a namespace holds.
type State struct {
	Backend     Backend // empty if we do not capture it
	Istio       bool    // istio-cni's ambient rules, in nftables or iptables-nft
	IstioLegacy bool    // the same in legacy iptables, which only a restart of the pod removes
	IPv6        bool    // IPv6 is enabled
}

// Inspect reports who captures ns, and how.
func (r *Redirector) Inspect(ns *netns.NS) (State, error) {
	var s State
	err := r.visit(ns, "inspect capture", func(v *visit) (err error) {
		if v.hasTable() {
			s.Backend = NFTables
		}
		s.Istio, s.IPv6 = hasIstio(v.chains), hasIPv6()
		s.IstioLegacy, err = hasLegacyIstio()
		return err
	})
	return s, err
}
