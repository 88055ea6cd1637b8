package identity

import (
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func current(issuer *certificates.Cert, id string) *certificates.Cert {
	return issuer.Leaf(id, time.Now().Add(-time.Minute), time.Hour)
}

func TestPeerChecks(t *testing.T) {
	root := certificates.NewRoot("root")
	own := certificateOf(webID, current(root, webID))
	s := expect.Must(New(Options{CertDir: t.TempDir()}))
	serverOnly := *current(root, dbID).Chain[0]
	serverOnly.ExtKeyUsage, serverOnly.SerialNumber, serverOnly.PublicKey = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, nil, nil

	for name, c := range map[string]struct {
		chain              []*x509.Certificate
		asServer, asClient string
	}{
		"the expected identity":    {current(root, dbID).Chain[:1], "", ""},
		"through an intermediate":  {current(root.Intermediate("i"), dbID).Chain[:2], "", ""},
		"without its intermediate": {current(root.Intermediate("i"), dbID).Chain[:1], "unknown authority", "unknown authority"},
		"another account":          {current(root, webID).Chain, "wrong identity", ""},
		"another trust domain":     {current(root, "spiffe://other/ns/shop/sa/db").Chain, "wrong identity", "wrong identity"},
		"not a mesh identity":      {current(root, "spiffe://td/db").Chain, "wrong identity", "wrong identity"},
		"another root, sent along": {current(certificates.NewRoot("root"), dbID).Chain, "unknown authority", "unknown authority"},
		"expired":                  {root.Leaf(dbID, time.Now().Add(-time.Hour), time.Minute).Chain, "expired", "expired"},
		"for servers only":         {root.Issue(&serverOnly).Chain, "", "usage"},
		"none":                     {nil, "no certificate", "no certificate"},
	} {
		t.Run(name, func(t *testing.T) {
			peer, err := s.VerifyServer(own, c.chain, []string{"spiffe://td/ns/x/sa/y", dbID})
			expect.Error(t, err, c.asServer)
			if err == nil && peer.ID != dbID {
				t.Errorf("the server is %q", peer.ID)
			}
			peer, err = s.VerifyClient(own, c.chain)
			expect.Error(t, err, c.asClient)
			if err == nil && peer.ID != c.chain[0].URIs[0].String() {
				t.Errorf("the client is %q", peer.ID)
			}
		})
	}
}

func TestRevocationReachesNewAndOpenConnections(t *testing.T) {
	root := certificates.NewRoot("root")
	intermediate := root.Intermediate("i")
	own := certificateOf(webID, current(root, webID))
	leaves := []*certificates.Cert{current(root, dbID), current(intermediate, dbID), current(root, dbID)}
	dir := t.TempDir()
	path := filepath.Join(dir, "crl.pem")
	s := expect.Must(New(Options{CertDir: dir, CRLPath: path}))
	stop := setup.Start(t, s.Run)
	var open []Peer
	for _, leaf := range leaves {
		open = append(open, expect.Must(s.VerifyClient(own, leaf.Chain)))
	}

	changed := s.RevocationsChanged()
	lists := slices.Concat(root.Revoke(leaves[0].Chain[0]), root.Revoke(intermediate.Chain[0]))
	setup.WriteFiles(t, dir, map[string][]byte{"crl.pem": lists})
	<-changed
	stop()
	check := func(when string) {
		t.Helper()
		for i, want := range []bool{true, true, false} {
			_, err := s.VerifyServer(own, leaves[i].Chain, []string{dbID})
			if s.Revoked(open[i]) != want || errors.Is(err, ErrRevoked) != want {
				t.Errorf("%s: peer %d: open connection revoked: %v; new connection: %v", when, i, s.Revoked(open[i]), err)
			}
		}
	}
	check("with the lists")

	setup.WriteFiles(t, dir, map[string][]byte{"crl.pem": lists[:len(lists)-40]})
	expect.Error(t, s.loadRevocations(), "cut short")
	check("with a half-written file")
	_, err := New(Options{CertDir: dir, CRLPath: path})
	expect.Error(t, err, "CRL_PATH")
	expect.NoError(t, errors.Join(os.Remove(path), s.loadRevocations()))
	check("with the file gone")

	setup.WriteFiles(t, dir, map[string][]byte{"crl.pem": root.Revoke()})
	expect.Error(t, s.loadRevocations(), "")
	if s.Revoked(open[0]) {
		t.Error("an empty list did not lift the revocation")
	}
}
