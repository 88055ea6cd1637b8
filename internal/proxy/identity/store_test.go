package identity

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

const (
	webID = "spiffe://td/ns/shop/sa/web"
	dbID  = "spiffe://td/ns/shop/sa/db"
)

func certificateOf(id string, leaf *certificates.Cert) *Certificate {
	return expect.Must(NewCertificate(id, leaf.Key, leaf.Chain, leaf.Roots()))
}

// issuer is a CA that can be stopped, with a wall clock that can be moved while timers stand still.
type issuer struct {
	*Store
	registry *prometheus.Registry
	skew     atomic.Int64

	mu                        sync.Mutex
	root                      *certificates.Cert
	lifetime, backdate, delay time.Duration
	down                      bool
	asked                     []string
}

func withIssuer(t *testing.T, test func(*testing.T, *issuer)) {
	synctest.Test(t, func(t *testing.T) {
		i := &issuer{registry: prometheus.NewRegistry(), root: certificates.NewRoot("a"), lifetime: time.Hour}
		i.Store = expect.Must(New(Options{Source: issuerSource{i}, Now: i.wall, Registerer: i.registry}))
		setup.Start(t, i.Run)
		test(t, i)
	})
}

func (i *issuer) wall() time.Time { return time.Now().Add(time.Duration(i.skew.Load())) }

func (i *issuer) set(change func()) {
	i.mu.Lock()
	defer i.mu.Unlock()
	change()
}

func (i *issuer) requests() (n int) {
	synctest.Wait()
	i.set(func() { n = len(i.asked) })
	return n
}

func (i *issuer) secondsLeft() float64 {
	for _, family := range expect.Must(i.registry.Gather()) {
		if family.GetName() == "ambientd_certificate_seconds_left" {
			return family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	return -1
}

type issuerSource struct{ *issuer }

func (issuerSource) Run(ctx context.Context, _ func()) { <-ctx.Done() }
func (issuerSource) address() string                   { return "ca:1" }

func (i issuerSource) Fetch(ctx context.Context, id string) (*Certificate, error) {
	var delay time.Duration
	i.set(func() { i.asked, delay = append(i.asked, id), i.delay })
	select {
	case <-time.After(delay):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.down {
		return nil, errors.New("the CA is down")
	}
	return certificateOf(id, i.root.Leaf(id, i.wall().Add(-i.backdate), i.backdate+i.lifetime)), nil
}

func TestValidCertificateServesWhileTheCAIsDown(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.Hold(webID)
		first := expect.Must(i.Get(t.Context(), webID))
		i.set(func() { i.down = true })
		for range 3590 {
			time.Sleep(time.Second)
			if i.Lookup(webID) != first {
				t.Fatal("the valid certificate was discarded")
			}
		}
		if n := i.requests(); n < 10 || n > 60 {
			t.Errorf("%d requests in half an hour of failures, want retries with backoff", n)
		}
		if left := i.secondsLeft(); left != 10 {
			t.Errorf("the metric shows %v s left, want 10", left)
		}
		i.set(func() { i.down = false })
		time.Sleep(9 * time.Second)
		if i.Lookup(webID) == first || i.secondsLeft() < 3500 {
			t.Error("the CA came back ten seconds before expiry, and was not noticed")
		}
	})
}

func TestRenewalFollowsTheWallClock(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.set(func() { i.delay = 100 * time.Millisecond })
		i.Hold(webID)
		expect.Must(i.Get(t.Context(), webID))
		i.skew.Add(int64(48 * time.Hour))
		if i.Lookup(webID) != nil {
			t.Fatal("an expired certificate is on offer")
		}
		time.Sleep(time.Second)
		woken := i.Lookup(webID)
		if woken == nil {
			t.Fatal("no renewal a second after the machine woke")
		}
		time.Sleep(29 * time.Minute)
		if i.Lookup(webID) != woken {
			t.Error("the next renewal came early")
		}
		time.Sleep(2 * time.Minute)
		if i.Lookup(webID) == woken {
			t.Error("the next renewal came late")
		}
		i.skew.Store(0)
		time.Sleep(time.Second)
		if i.Lookup(webID).TLS.Leaf.NotBefore.After(i.wall()) {
			t.Error("after the clock went back, the certificate is from the future")
		}
	})
}

func TestShortBackdatedCertificateDoesNotRenewInALoop(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.set(func() { i.lifetime, i.backdate = time.Minute, 2*time.Minute })
		i.Hold(webID)
		time.Sleep(5*time.Minute + time.Second)
		if n := i.requests(); n != 11 {
			t.Errorf("%d requests in five minutes, want one every 30 s", n)
		}
	})
}

func TestWaitingConnectionGoesAheadOfPrefetches(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.set(func() { i.delay = time.Second })
		for n := range 50 {
			i.Hold(fmt.Sprint(dbID, n))
		}
		if n := i.requests(); n != maxFetches {
			t.Errorf("%d requests at once", n)
		}
		start := time.Now()
		expect.Must(i.Get(t.Context(), webID))
		if took := time.Since(start); took != 2*time.Second {
			t.Errorf("the connection waited %v, want one round and then its own", took)
		}
	})
}

func TestGetAndDumpNameTheFailure(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.set(func() { i.down = true })
		i.Hold(webID)
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		_, err := i.Get(ctx, webID)
		expect.Error(t, err, "the CA is down")
		if state := i.Dump()[0].State; !errors.Is(err, ErrUnavailable) || state != "Unavailable: the CA is down" {
			t.Errorf("got %v, and state %q", err, state)
		}
		i.set(func() { i.down = false })
		cert := expect.Must(i.Get(t.Context(), webID))
		status := i.Dump()[0]
		if status.State != "Available" || len(status.CertChain) != 1 || len(status.RootCerts) != 1 || status.CertChain[0].SerialNumber != cert.TLS.Leaf.SerialNumber.String() {
			t.Errorf("dumped %+v", status)
		}
		if text := string(expect.Must(json.Marshal(status))); !strings.Contains(text, `"pem":"LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0t`) {
			t.Errorf("the dump has no base64 of a PEM certificate: %s", text)
		}
	})
}

func TestUnusedCertificatesAreForgotten(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		first, second := i.Hold(webID), i.Hold(webID)
		expect.Must(i.Get(t.Context(), dbID))
		synctest.Wait()
		first()
		first()
		if i.Lookup(webID) == nil {
			t.Error("forgotten while still held")
		}
		second()
		if i.Lookup(webID) != nil {
			t.Error("kept after the last release")
		}
		time.Sleep(31 * time.Minute)
		if len(i.Dump()) != 0 || i.secondsLeft() != -1 {
			t.Errorf("still holds %v", i.Dump())
		}
	})
}

func TestAdoptWaitsUntilEveryCertificateIsOfTheNewGeneration(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		i.Hold(webID)
		i.Hold(dbID)
		synctest.Wait()
		next := certificates.NewRoot("b")
		generation := pki.Generation(next.Chain[0].SubjectKeyId, next.Roots())
		expect.NoError(t, i.Adopt(t.Context(), "another-ca:1", generation))
		time.AfterFunc(5*time.Second, func() { i.set(func() { i.root = next }) })
		expect.NoError(t, i.Adopt(t.Context(), "ca:1", generation))
		for _, id := range []string{webID, dbID} {
			if !i.Lookup(id).RootCerts[0].Equal(next.Chain[0]) {
				t.Errorf("%s still has the old root", id)
			}
		}
		if n := i.requests(); n > 16 {
			t.Errorf("%d requests while the CA was behind, want backoff", n)
		}
	})
}

func TestAdoptKnowsItsCAUnderAnotherAddress(t *testing.T) {
	withIssuer(t, func(t *testing.T, i *issuer) {
		adopt := func(root *certificates.Cert) {
			i.set(func() { i.root = root })
			expect.NoError(t, i.Adopt(t.Context(), "alias:1", pki.Generation(root.Chain[0].SubjectKeyId, root.Roots())))
		}
		adopt(certificates.NewRoot("first"))
		i.Hold(webID)
		synctest.Wait()
		next := certificates.NewRoot("next")
		adopt(next)
		if !i.Lookup(webID).RootCerts[0].Equal(next.Chain[0]) {
			t.Error("the step is confirmed, but the certificate has the old root")
		}
	})
}
