package control

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// reporter tells a root rotation how far this replica's proxies have got. It is idle at other times.
type reporter struct {
	port *TLSPort
	// name differs for each process, so that a restart does not overwrite the record of what was issued.
	name string

	mu     sync.Mutex
	ledger map[string]map[string]ca.Issuance
}

func newReporter(p *TLSPort) *reporter {
	return &reporter{port: p, name: withRandomSuffix(p.options.Name), ledger: map[string]map[string]ca.Issuance{}}
}

func proxyName(c authn.Caller) string {
	return c.Namespace + "/" + cmp.Or(c.Pod, c.ServiceAccount)
}

func (r *reporter) issued(caller authn.Caller, id pki.ID, by *ca.Bundle) {
	if by.Step == "" {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	name := proxyName(caller)
	if r.ledger[name] == nil {
		r.ledger[name] = map[string]ca.Issuance{}
	}
	r.ledger[name][id.String()] = ca.Issuance{Generation: by.Generation, UnixMilli: time.Now().UnixMilli()}
}

func (r *reporter) run(ctx context.Context) error {
	var beat uint64
	var fault pace.Fault
	for wait := ca.ReportInterval; pace.Sleep(ctx, wait); {
		start := time.Now()
		var err error
		if bundle, _ := r.port.authority.Current(); bundle != nil && bundle.Step != "" {
			beat++
			err = r.write(ctx, bundle, beat)
		} else if beat > 0 {
			r.mu.Lock()
			clear(r.ledger)
			r.mu.Unlock()
			if err = r.port.store.PutReport(ctx, r.name, nil); err == nil {
				beat = 0
			}
		}
		if fault.IsNew(ctx, err) {
			r.port.options.Log.Warn("cannot report the progress of the root rotation; retrying", "error", err)
		}
		// A report reads the whole mesh, and a rotation can last for days: a large mesh reports less often.
		wait = min(max(ca.ReportInterval, 10*time.Since(start)), 5*time.Second)
	}
	return nil
}

func (r *reporter) write(ctx context.Context, bundle *ca.Bundle, beat uint64) error {
	holders, loaded := r.holders()
	if !loaded {
		return nil
	}
	report := &ca.Report{Beat: beat, Generation: bundle.Generation, Places: slices.Sorted(maps.Keys(holders))}
	for _, p := range r.port.xds.Proxies() {
		entry := ca.ProxyReport{Name: proxyName(p.Caller), Confirms: p.Extended, Generation: p.Generation}
		held := []string{r.port.id(p.Caller.Namespace, p.Caller.ServiceAccount)}
		switch {
		case slices.Contains(r.port.options.TrustedNodeAccounts, p.Caller.Account()) && p.Caller.Node != "":
			entry.Place = "node/" + p.Caller.Node
			held = slices.Sorted(maps.Keys(holders[entry.Place]))
		case p.Caller.Pod != "":
			entry.Place = "pod/" + entry.Name
		default:
			entry.Place = vmPlace(p.Caller.Namespace, p.IP)
		}
		if !p.Extended {
			entry.Holds = held
		}
		report.Proxies = append(report.Proxies, entry)
	}
	r.mu.Lock()
	report.Issued = r.ledger
	data, err := report.Encode()
	r.mu.Unlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	return r.port.store.PutReport(ctx, r.name, data)
}

// holders returns the identities that the proxy of each node and VM needs.
func (r *reporter) holders() (holders map[string]map[string]bool, loaded bool) {
	holders = map[string]map[string]bool{}
	loaded = r.port.xds.Workloads(func(w *workload.Workload) {
		if w.GetTunnelProtocol() != workload.TunnelProtocol_HBONE || w.GetNativeTunnel() {
			return
		}
		place := "node/" + w.GetNode()
		if w.GetNode() == "" {
			if len(w.GetAddresses()) == 0 || !strings.Contains(w.GetUid(), "/WorkloadEntry/") {
				return
			}
			ip, _ := netip.AddrFromSlice(w.GetAddresses()[0])
			place = vmPlace(w.GetNamespace(), ip)
		}
		if holders[place] == nil {
			holders[place] = map[string]bool{}
		}
		holders[place][r.port.id(w.GetNamespace(), w.GetServiceAccount())] = true
	})
	return holders, loaded
}

func vmPlace(namespace string, ip netip.Addr) string {
	return "vm/" + namespace + "/" + ip.String()
}
