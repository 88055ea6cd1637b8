package redirect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

var (
	// ErrDrift reports that the kernel holds something other than what a Config asks for. Apply repairs it.
	ErrDrift = errors.New("capture has drifted")
	// ErrNotCaptured is the ErrDrift of a namespace that holds none of our rules.
	ErrNotCaptured = fmt.Errorf("%w: the namespace has no capture rules", ErrDrift)
	// ErrOutgrown is the ErrDrift of a namespace that nobody has damaged, but whose own networking has changed so
	// that capture must follow.
	ErrOutgrown = fmt.Errorf("%w: the namespace's own networking has changed", ErrDrift)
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
	backend  Backend
	auto     bool
	features features
	loader   tc.Loader
	sharer   tc.Sharer
	readings readings
	closing  errgroup.Group
}

// New returns a Redirector that gives backend to namespaces that have none yet. It tries the backend in a scratch
// namespace, and returns ErrNotSupported with the cause if that fails. Auto tries eBPF, which costs less per packet,
// and then nftables.
func New(backend Backend) (*Redirector, error) {
	backend, err := ParseBackend(string(backend))
	if err != nil {
		return nil, err
	}
	candidates := []Backend{backend}
	if backend == Auto {
		candidates = []Backend{EBPF, NFTables}
	}
	r := &Redirector{auto: backend == Auto}
	r.closing.SetLimit(maxClosing)
	if err := r.probeFeatures(); err != nil {
		return nil, fmt.Errorf("capture is %w: %w", ErrNotSupported, err)
	}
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
func (r *Redirector) Close() error {
	return errors.Join(r.closing.Wait(), r.loader.Close(), r.sharer.Close())
}

// Apply makes ns capture what c says, and changes nothing if it already does. Open connections are not disturbed.
// istio-cni's nftables and iptables-nft rules go in the transaction that brings ours.
//
// A namespace keeps the backend that it has, for as long as that can work. It gets nftables in place of eBPF if it has
// NAT rules, istio-cni's included, or a bridge, or if eBPF cannot work on one of its interfaces. With Auto, so does a new one with
// virtual interfaces: those appear later, and nftables captures them from their first packet.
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
			if cause := v.applyEBPF(&r.loader, c); cause != nil {
				return withCause(v.moveToNFTables(&r.loader, c), cause)
			}
			return nil
		case backend == "" && r.backend == EBPF && (!r.auto || len(c.VirtualInterfaces) == 0):
			if cause := v.applyEBPF(&r.loader, c); cause != nil {
				return withCause(errors.Join(v.applyNAT(c), detachPrograms(v.rt)), cause)
			}
			return nil
		}
		return v.applyNAT(c)
	})
}

// withCause adds to the failure of nftables why eBPF gave way to it.
func withCause(err, cause error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w (eBPF had given way: %s)", err, cause.Error())
}

// Verify compares the kernel's rules, programs and routes in ns with c. A difference is an ErrDrift that names it.
func (r *Redirector) Verify(ns *netns.NS, c Config) error {
	return r.verify(ns, c, verifyRoutes)
}

// VerifyRules is Verify without the routes and policy rules, which take most of its time. It is
// for a caller that listens to the kernel's announcements of those, and has heard none since a Verify.
func (r *Redirector) VerifyRules(ns *netns.NS, c Config) error {
	return r.verify(ns, c, func(*netlink.Handle, Config) error { return nil })
}

func (r *Redirector) verify(ns *netns.NS, c Config, routes func(*netlink.Handle, Config) error) error {
	if err := c.Validate(); err != nil {
		return err
	}
	c = c.normal()
	return r.visit(ns, "verify capture", func(v *visit) error {
		backend, err := v.backend()
		switch {
		case err != nil:
		case backend == NFTables:
			err = v.verifyNAT(c)
		case backend == EBPF:
			err = v.verifyEBPF(c)
		default:
			err = ErrNotCaptured
		}
		if err != nil {
			return err
		}
		if hasIstio(v.chains) {
			return drift("istio-cni's rules are present too")
		}
		if err := routes(v.rt, c); err != nil || backend == EBPF {
			return err
		}
		return cmp.Or(v.verifyEntrances(), v.verifyEarlyDemux())
	})
}

// Remove ends capture in ns, ours and istio-cni's, and resets the connections that pass through the proxy. To let
// those finish, first apply [Config.Leaving] and wait until [Carrying] shows none open.
//
// It cannot remove legacy iptables rules: where Inspect reports those, the namespace stays captured, and keeps the
// routes that they need.
func (r *Redirector) Remove(ns *netns.NS) error {
	// A sidecar's sockets can have the proxy's mark too.
	if held, err := r.Inspect(ns); err == nil && (held.Backend != "" || held.Istio) && !held.IstioLegacy {
		resetCarried(ns)
	}
	return r.visit(ns, "remove capture", func(v *visit) error {
		var b nft.Batch
		if err := deleteIstio(v.nft, &b, v.chains); err != nil {
			return err
		}
		if err := v.removeOurs(&b); err != nil {
			return err
		}
		legacy, err := hasLegacyIstio()
		if err != nil {
			return err
		}
		if legacy {
			return yieldRoutes(v.rt)
		}
		if err := v.restoreEarlyDemux(); err != nil {
			return err
		}
		return removeRoutes(v.rt)
	})
}

// HandBack leaves ns to istio-cni: it removes only what is ours. It refuses until istio-cni has written its rules, so
// there is no uncaptured moment. The table ambientd_zone stays if open connections depend on it, and early
// demultiplexing stays off.
func (r *Redirector) HandBack(ns *netns.NS) error {
	var kept []nft.TableID
	open, err := ns.Sockets()
	if err != nil || slices.ContainsFunc(open, func(s netns.Socket) bool { return s.Mark == ProxyMark|wellknown.OwnZoneBit }) {
		kept = append(kept, zoneTableID)
	}
	return r.visit(ns, "hand capture back", func(v *visit) error {
		legacy, err := hasLegacyIstio()
		if err != nil {
			return err
		}
		if !legacy && !hasIstio(v.chains) {
			return errors.New("istio-cni has not written its rules yet")
		}
		if err := v.removeOurs(&nft.Batch{}, kept...); err != nil {
			return err
		}
		return yieldRoutes(v.rt)
	})
}

func (v *visit) removeOurs(b *nft.Batch, kept ...nft.TableID) error {
	v.deleteTables(b, kept...)
	if err := v.nft.Commit(b); err != nil {
		return err
	}
	return errors.Join(v.setEntrances(nil), detachPrograms(v.rt))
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
