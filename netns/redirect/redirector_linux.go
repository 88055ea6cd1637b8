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
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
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
	loader  tc.Loader
	closing errgroup.Group
}

// New returns a Redirector that gives backend to namespaces that have none yet. It tries the backend in a scratch
// namespace, and returns ErrNotSupported with the cause if that fails.
func New(backend Backend) (*Redirector, error) {
	backend, err := ParseBackend(string(backend))
	if err != nil {
		return nil, err
	}
	candidates := []Backend{backend}
	if backend == Auto {
		candidates = []Backend{NFTables, EBPF}
	}
	r := &Redirector{}
	r.closing.SetLimit(maxClosing)
	var errs error
	for _, r.backend = range candidates {
		if err = r.probe(r.backend); err == nil {
			return r, nil
		}
		errs = errors.Join(errs, err)
	}
	return nil, errors.Join(errs, r.Close())
}

// Backend returns the backend for new namespaces. It is never Auto.
func (r *Redirector) Backend() Backend { return r.backend }

// Close releases what r holds. Captured namespaces stay captured.
func (r *Redirector) Close() error { return errors.Join(r.closing.Wait(), r.loader.Close()) }

// visit is one call's sockets in a namespace, and what it found there.
type visit struct {
	nft    *nft.Conn
	rt     *netlink.Handle
	chains []nft.ChainInfo
	hooks  []tc.Hook // read by backend, unless it finds our table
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
	// eBPF needs no nftables in the kernel, and such a kernel has no chains.
	if r.backend == EBPF && (errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL)) {
		err = nil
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

// backend returns the one that the namespace has, or "".
func (v *visit) backend() (_ Backend, err error) {
	if v.hasTable() {
		return NFTables, nil
	}
	if v.hooks, err = readHooks(v.rt); err != nil || !slices.ContainsFunc(v.hooks, tc.Hook.Attached) {
		return "", err
	}
	return EBPF, nil
}

// Apply makes ns capture what c says, and changes nothing if it already does. Open connections are not disturbed.
// istio-cni's nftables and iptables-nft rules go in the transaction that brings ours.
//
// A namespace keeps the backend that it has. One that has none gets nftables in place of eBPF if istio-cni captures
// it, since its connections depend on NAT, or if eBPF cannot work on one of its interfaces.
func (r *Redirector) Apply(ns *netns.NS, c Config) error {
	if err := c.Validate(); err != nil {
		return err
	}
	c = c.normal()
	return r.visit(ns, "apply capture", func(v *visit) error {
		if err := addRoutes(v.rt, c); err != nil {
			return err
		}
		switch backend, err := v.backend(); {
		case err != nil:
			return err
		case backend == EBPF:
			if err := attachPrograms(&r.loader, v.hooks, c); err != nil {
				return err
			}
			return v.commitWithoutIstio(&nft.Batch{})
		case backend == "" && r.backend == EBPF:
			return r.startEBPF(v, c)
		}
		return v.applyTable(c)
	})
}

func (r *Redirector) startEBPF(v *visit, c Config) error {
	legacy, err := hasLegacyIstio()
	if err != nil {
		return err
	}
	if legacy || hasIstio(v.chains) || checksSourceByMark(v.hooks) {
		return v.applyTable(c)
	}
	cause := attachPrograms(&r.loader, v.hooks, c)
	if cause == nil {
		return nil
	}
	if err := errors.Join(v.applyTable(c), detachPrograms(v.rt)); err != nil {
		return errors.Join(cause, err)
	}
	return nil
}

func (v *visit) applyTable(c Config) error {
	difference, err := v.nft.Compare(podTable(c), v.chains)
	if err != nil {
		return err
	}
	var b nft.Batch
	b.Repair(difference)
	return v.commitWithoutIstio(&b)
}

func (v *visit) commitWithoutIstio(b *nft.Batch) error {
	if err := deleteIstio(v.nft, b, v.chains); err != nil {
		return err
	}
	return v.nft.Commit(b)
}

// Verify compares the kernel's rules, programs and routes in ns with c. A difference is an ErrDrift that names it.
func (r *Redirector) Verify(ns *netns.NS, c Config) error {
	if err := c.Validate(); err != nil {
		return err
	}
	c = c.normal()
	return r.visit(ns, "verify capture", func(v *visit) error {
		backend, err := v.backend()
		switch {
		case err != nil:
		case backend == NFTables:
			err = v.verifyTable(c)
		case backend == EBPF:
			err = verifyPrograms(v.hooks, c)
		default:
			err = ErrNotCaptured
		}
		if err != nil {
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
	if err := v.nft.Commit(b); err != nil {
		return err
	}
	return detachPrograms(v.rt)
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
		if s.Backend, err = v.backend(); err != nil {
			return err
		}
		s.Istio, s.IPv6 = hasIstio(v.chains), hasIPv6()
		s.IstioLegacy, err = hasLegacyIstio()
		return err
	})
	return s, err
}
