package identity

import (
	"crypto/x509"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// Dump lists every identity in use, sorted.
func (s *Store) Dump() []dump.Identity {
	s.mu.RLock()
	defer s.mu.RUnlock()
	list := make([]dump.Identity, 0, len(s.entries))
	for id, e := range s.entries {
		status := dump.Identity{Identity: id, State: dump.Initializing, CertChain: []dump.Certificate{}, RootCerts: []dump.Certificate{}}
		switch {
		case e.cert.usableAt(s.now()):
			status.State, status.CertChain, status.RootCerts = dump.Available, dumpCerts(e.cert.chain), dumpCerts(e.cert.RootCerts)
		case e.err != nil:
			status.State = dump.Unavailable + e.err.Error()
		case e.cert != nil:
			status.State = dump.Unavailable + "expired"
		}
		list = append(list, status)
	}
	slices.SortFunc(list, func(a, b dump.Identity) int { return strings.Compare(a.Identity, b.Identity) })
	return list
}

func dumpCerts(certs []*x509.Certificate) []dump.Certificate {
	dumped := make([]dump.Certificate, len(certs))
	for i, c := range certs {
		dumped[i] = dump.Certificate{PEM: pki.EncodeCertificates(c), SerialNumber: c.SerialNumber.String(), NotBefore: c.NotBefore, NotAfter: c.NotAfter}
	}
	return dumped
}

func newFetchCounter() *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "ambientd_certificate_fetches_total",
		Help: "Attempts to get or renew a certificate.",
	}, []string{"result"})
}

// collector computes the time left at each scrape, so a series goes with its identity.
type collector struct {
	store *Store
}

func timeLeftDesc() *prometheus.Desc {
	return prometheus.NewDesc("ambientd_certificate_seconds_left",
		"Time until an identity's certificate expires; 0 if it has no valid one.", []string{"identity"}, nil)
}

func (c collector) Describe(ch chan<- *prometheus.Desc) {
	ch <- timeLeftDesc()
	c.store.fetches.Describe(ch)
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	left := map[string]float64{}
	c.store.mu.RLock()
	now := c.store.now()
	for id, e := range c.store.entries {
		left[id] = 0
		if e.cert.usableAt(now) {
			left[id] = e.cert.TLS.Leaf.NotAfter.Sub(now).Seconds()
		}
	}
	c.store.mu.RUnlock()
	desc := timeLeftDesc()
	for id, seconds := range left {
		ch <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, seconds, strings.ToValidUTF8(id, "?"))
	}
	c.store.fetches.Collect(ch)
}
