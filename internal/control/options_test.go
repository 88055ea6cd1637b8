package control

import (
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestBadOptionsAreRefusedWithTheCause(t *testing.T) {
	for cause, o := range map[string]Options{
		`the trust domain "Example.org"`:    {Mesh: translate.Options{TrustDomain: "Example.org"}},
		`the namespace "a.b"`:               {Mesh: translate.Options{SystemNamespace: "a.b"}},
		`"ztunnel" must be namespace`:       {TrustedNodeAccounts: []string{"ztunnel"}},
		"at most --max-cert-ttl":            {TTL: time.Hour, MaxTTL: time.Minute},
		"--signer-roots go together":        {SignerName: "example.org/signer"},
		"--signer-name needs an API server": {SignerName: "example.org/signer", Cluster: kube.Config{Manifests: t.TempDir()}},
	} {
		expect.Error(t, o.complete(), cause)
	}
}
