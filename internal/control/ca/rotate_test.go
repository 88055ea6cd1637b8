package ca

import (
	"context"
	"crypto/x509"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func leafOf(b *Bundle) []*x509.Certificate {
	return expect.Must(b.Sign(Request{CSR: expect.Must(ParseCSR([]byte(csrFor()))), URIs: []*url.URL{expect.Must(url.Parse(webID))}, TTL: time.Hour}))
}

func TestNeighbouringStepsTrustEachOther(t *testing.T) {
	for name, ends := range map[string][2]Files{
		"self-made":  {expect.Must(NewRoot("td")), expect.Must(NewRoot("td"))},
		"plugged in": {certificates.NewRoot("a").Intermediate("a1").Files(), certificates.NewRoot("b").Intermediate("b1").Files()},
	} {
		t.Run(name, func(t *testing.T) {
			states := []*Bundle{expect.Must(ParseBundle(ends[0]))}
			files := expect.Must(beginRotation(expect.Must(ParseBundle(ends[0])), expect.Must(ParseBundle(ends[1]))))
			for range 3 {
				states = append(states, expect.Must(ParseBundle(files)))
				files = expect.Must(nextStep(expect.Must(ParseBundle(files))))
			}
			first, last := states[0], expect.Must(ParseBundle(files))
			for i, b := range states[1:] {
				for _, pair := range [][2]*Bundle{{states[i], b}, {b, states[i]}} {
					if _, err := pair[0].verify(leafOf(pair[1]), x509.ExtKeyUsageAny); err != nil {
						t.Errorf("a proxy in step %q refuses one in step %q: %v", pair[0].Step, pair[1].Step, err)
					}
				}
				if leaf := leafOf(b)[0]; pki.Generation(leaf.AuthorityKeyId, b.Roots) != b.Generation || b.Generation == states[i].Generation {
					t.Errorf("a proxy cannot tell step %q from its certificate", b.Step)
				}
			}
			_, err := last.verify(leafOf(first), x509.ExtKeyUsageAny)
			expect.Error(t, err, "unknown authority")
			// Control's own chain still verifies for a proxy whose root file is from before the rotation.
			_, err = first.verify(slices.Concat(leafOf(last), last.bridge), x509.ExtKeyUsageServerAuth)
			expect.NoError(t, err)
			for name, data := range files {
				if strings.HasPrefix(name, nextPrefix) || name == stepFile || slices.Equal(data, ends[0][KeyFile]) {
					t.Errorf("%s is left over", name)
				}
			}
		})
	}
}

func TestWhatARotationWaitsFor(t *testing.T) {
	ours := func(generation string) ProxyReport {
		return ProxyReport{Name: "p", Place: "node/a", Confirms: true, Generation: generation}
	}
	ztunnel := ProxyReport{Name: "z", Place: "node/a", Holds: []string{webID}}
	replica := func(proxies ...ProxyReport) *Report {
		return &Report{Generation: "new", Places: []string{"node/a"}, Proxies: proxies}
	}
	issued := func(generation string, at int64) *Report {
		return &Report{Issued: map[string]map[string]Issuance{"z": {webID: {generation, at}}}}
	}
	type reports = map[string]*Report
	for name, c := range map[string]struct {
		live, dead reports
		ignore     []string
		want       string
	}{
		"no control":                      {want: "no replica"},
		"a replica behind":                {live: reports{"1": replica(ours("new")), "2": {Generation: "old"}}, want: "replica 2"},
		"our proxy behind":                {live: reports{"1": replica(ours("old"))}, want: "node/a: the proxy is renewing"},
		"our proxy on another replica":    {live: reports{"1": replica(), "2": replica(ours("new"))}},
		"a proxy that is not connected":   {live: reports{"1": replica()}, dead: reports{"0": replica(ours("new"))}, want: "not connected"},
		"unless it is ignored":            {live: reports{"1": replica()}, ignore: []string{"node/a"}},
		"ztunnel before it renews":        {live: reports{"1": replica(ztunnel)}, want: webID},
		"ztunnel renewed by a dead one":   {live: reports{"1": replica(ztunnel)}, dead: reports{"0": issued("new", 1)}},
		"ztunnel set back by a laggard":   {live: reports{"1": replica(ztunnel)}, dead: reports{"0": issued("new", 1), "9": issued("old", 2)}, want: webID},
		"the old proxy during an upgrade": {live: reports{"1": replica(ztunnel, ours("new"))}, want: webID},
	} {
		got := strings.Join(outstanding("new", c.live, c.dead, c.ignore), "\n")
		if !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s: waits for %q, want %q", name, got, c.want)
		}
	}
}

func TestRotationWaitsForAReplicaThatHasNotSeenIt(t *testing.T) {
	r := Rotation{Replicas: func(context.Context) ([]string, error) { return []string{"control-a", "control-b"}, nil }}
	if got := r.silent(t.Context(), map[string]*Report{"control-a-x7k2pq": {}}); len(got) != 1 || !strings.Contains(got[0], "control-b") {
		t.Errorf("waits for %q", got)
	}
}

func TestRotationStopsSafelyAndResumes(t *testing.T) {
	store := StateDir(t.TempDir())
	synctest.Test(t, func(t *testing.T) {
		current := func() *Bundle { return expect.Must(ParseBundle(expect.Must(store.Load()))) }
		rotate := func(to Files, replicaFollows func(Step) bool) error {
			stop := setup.Start(t, func(ctx context.Context) error {
				for beat := uint64(0); ctx.Err() == nil; beat++ {
					if files, _ := store.Load(); files != nil && current().Step != "" && replicaFollows(current().Step) {
						_ = store.PutReport(ctx, "one", expect.Must((&Report{Beat: beat, Generation: current().Generation}).Encode()))
					}
					time.Sleep(ReportInterval - time.Millisecond)
				}
				return nil
			})
			defer stop()
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			return (&Rotation{Store: store, To: to, Progress: func(Step, []string) {}}).Run(ctx)
		}
		always := func(Step) bool { return true }
		expect.Error(t, rotate(nil, always), "no CA here")
		expect.NoError(t, Ensure(t.Context(), store, func() (Files, error) { return NewRoot("td") }))
		old := current()
		expect.Error(t, rotate(expect.Must(store.Load()), always), "the one in use")

		expect.Error(t, rotate(nil, func(s Step) bool { return s == StepTrust }), `stopped in step "sign"`)
		target := current().cert
		expect.Error(t, rotate(certificates.NewRoot("another").Files(), always), "under way")
		expect.NoError(t, rotate(nil, always))
		if b := current(); b.Step != "" || len(b.Roots) != 1 || !b.Roots[0].Equal(target) || target.Equal(old.cert) {
			t.Errorf("ended in step %q with %d roots, or not with the root that it began to move to", b.Step, len(b.Roots))
		}

		expect.NoError(t, rotate(certificates.NewRoot("corporate").Intermediate("mesh").Files(), always))
		expect.Error(t, rotate(nil, always), "--to")
	})
}
