package redirect

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
	"github.com/ambientd/ambientd/netns/redirect/internal/tc"
)

// visit is one call's sockets in a namespace, and what it found there.
type visit struct {
	nft      *nft.Conn
	rt       *netlink.Handle
	features features
	reading
	hooks []tc.Hook // read by backend, unless it finds the nftables backend
}

// reading is what is known of one version of a namespace's ruleset.
type reading struct {
	version nft.Version
	at      time.Time
	// settled says that the version was already there long before, so no commit was under way.
	settled  bool
	chains   []nft.ChainInfo
	verified string // the inputs of the table that the ruleset was seen to hold
}

// readings spare a sweep from reading rules again when no transaction has happened since.
type readings struct {
	mu     sync.Mutex
	latest map[uint64]reading
}

const (
	// maxReadings bounds what is remembered of namespaces that may be gone.
	maxReadings = 1024
	// A commit advances the generation just before its rules show, so a reading can in rare cases be of the old ones.
	// The first reading of a version is therefore made once more, when it is this old.
	maxReadingAge = time.Minute
)

func (r *readings) read(conn *nft.Conn) (reading, error) {
	version, err := conn.Version()
	if err != nil {
		return reading{}, err
	}
	r.mu.Lock()
	known, ok := r.latest[version.Namespace]
	r.mu.Unlock()
	same := ok && known.version == version
	if same && (known.settled || time.Since(known.at) < maxReadingAge) {
		return known, nil
	}
	chains, err := conn.Chains(unix.NFPROTO_UNSPEC)
	return reading{version: version, at: time.Now(), settled: same, chains: chains}, err
}

func (r *readings) keep(known reading) {
	if known.verified == "" || known.version.Namespace == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest == nil || len(r.latest) >= maxReadings {
		r.latest = make(map[uint64]reading)
	}
	r.latest[known.version.Namespace] = known
}

// visit runs f inside ns.
func (r *Redirector) visit(ns *netns.NS, doing string, f func(*visit) error) error {
	v := visit{features: r.features}
	conn, err := nft.Dial(ns)
	if err == nil {
		// Closing can take longer than all the rest.
		defer r.closing.Go(conn.Close)
		v.nft = conn
		v.reading, err = r.readings.read(conn)
	}
	if err == nil {
		err = ns.Do(func() (err error) {
			if v.rt, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
				return err
			}
			defer v.rt.Close()
			return f(&v)
		})
		r.readings.keep(v.reading)
	}
	if err != nil && !errors.Is(err, ErrDrift) {
		return fmt.Errorf("%s in %s: %w", doing, ns, err)
	}
	return err
}

func (v *visit) has(table nft.TableID) bool {
	return slices.ContainsFunc(v.chains, func(c nft.ChainInfo) bool { return c.Table == table })
}

// backend returns the one that the namespace has, or "".
func (v *visit) backend() (_ Backend, err error) {
	if v.has(podTableID) {
		return NFTables, nil
	}
	if v.hooks, err = readHooks(v.rt); err != nil || !hasPrograms(v.hooks) {
		return "", err
	}
	return EBPF, nil
}

// deleteTables adds the removal of our tables, but for those given, to b.
func (v *visit) deleteTables(b *nft.Batch, except ...nft.TableID) {
	for _, table := range []nft.TableID{podTableID, guardTableID, zoneTableID, entryTableID} {
		if !slices.Contains(except, table) && v.has(table) {
			b.DeleteTable(table)
		}
	}
}

func (v *visit) natTables(c Config, entering bool) []nft.Table {
	main := podTable(c, v.features)
	if entering {
		main.Chains = append(main.Chains, flagChain())
	}
	return []nft.Table{main, zoneTable()}
}

// applyTables makes want the only capture tables in the namespace, in one transaction.
func (v *visit) applyTables(want ...nft.Table) error {
	var b nft.Batch
	var kept []nft.TableID
	for _, table := range want {
		difference, err := v.nft.Compare(table, v.chains)
		if err != nil {
			return err
		}
		b.Repair(difference)
		kept = append(kept, table.ID)
	}
	v.deleteTables(&b, kept...)
	if err := deleteIstio(v.nft, &b, v.chains); err != nil {
		return err
	}
	return v.nft.Commit(&b)
}

// verifyTables compares the kernel with the tables that build makes of inputs.
func (v *visit) verifyTables(inputs string, build func() []nft.Table) error {
	if v.verified == inputs {
		return nil
	}
	for _, want := range build() {
		difference, err := v.nft.Compare(want, v.chains)
		switch {
		case err != nil:
			return err
		case difference.Missing && want.ID == podTableID:
			return ErrNotCaptured
		case difference.Reason != "":
			return drift("%s", difference.Reason)
		}
	}
	v.verified = inputs
	return nil
}
