package identity

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

// SavedFile is the certificate in Options.OutputDir. It is one file, not Istio's three,
// so that a crash cannot leave a key beside another key's certificate.
const SavedFile = "identity.json"

type saved struct {
	ID    string `json:"id"`
	Key   string `json:"key"`
	Chain string `json:"chain"`
	Roots string `json:"roots"`
}

// diskSource is the CA for a VM. It keeps the certificate on disk and renews with it, so the token is needed only once.
type diskSource struct {
	*caSource
	path   string
	log    *slog.Logger
	last   atomic.Pointer[Certificate]
	served atomic.Bool // whether the store has been given the certificate from disk
}

func newDiskSource(ca *caSource, dir string, log *slog.Logger) (*diskSource, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("OUTPUT_CERTS: %w", err)
	}
	s := &diskSource{caSource: ca, path: filepath.Join(dir, SavedFile), log: log}
	ca.conn.Enrolled = s.enrolled
	cert, err := s.load()
	if errors.Is(err, fs.ErrNotExist) {
		cert, err = adoptIstioFiles(dir)
	}
	switch {
	case err == nil && !cert.usableAt(time.Now()):
		log.Warn("the saved certificate has expired, so a valid token is needed", "path", s.path, "expired", cert.TLS.Leaf.NotAfter)
	case err == nil:
		s.last.Store(cert)
	case !errors.Is(err, fs.ErrNotExist):
		log.Warn("the saved certificate is unusable, so a valid token is needed", "path", s.path, "error", err)
	}
	return s, nil
}

// enrolled withholds an expired certificate, and its roots too: a new bundle may have come with a new root.
func (s *diskSource) enrolled() (*tls.Certificate, []*x509.Certificate) {
	if cert := s.last.Load(); cert.usableAt(time.Now()) {
		return cert.TLS, cert.RootCerts
	}
	return nil, nil
}

func (s *diskSource) Fetch(ctx context.Context, id string) (*Certificate, error) {
	if cert := s.last.Load(); cert != nil && cert.ID != id {
		// The CA would take this certificate in preference to the token, and issue the old identity again.
		s.last.Store(nil)
	} else if !s.served.Swap(true) && cert.usableAt(time.Now()) {
		return cert, nil
	}
	cert, err := s.caSource.Fetch(ctx, id)
	if err != nil {
		return nil, err
	}
	s.last.Store(cert)
	s.served.Store(true)
	if err := s.save(cert); err != nil {
		s.log.Error("cannot save the certificate, so a restart may need a new token", "error", err)
	}
	return cert, nil
}

func (s *diskSource) save(cert *Certificate) error {
	key, err := pki.EncodeKey(cert.TLS.PrivateKey)
	if err != nil {
		return err
	}
	data, err := json.Marshal(saved{cert.ID, string(key), string(pki.EncodeCertificates(cert.chain...)), string(pki.EncodeCertificates(cert.RootCerts...))})
	if err != nil {
		return err
	}
	return atomicfile.Write(s.path, data, 0o600)
}

func (s *diskSource) load() (*Certificate, error) {
	data, err := readFile(s.path)
	if err != nil {
		return nil, err
	}
	var v saved
	if json.Unmarshal(data, &v) != nil {
		return nil, errors.New("it is not JSON")
	}
	return parseCertificate(v.ID, []byte(v.Key), []byte(v.Chain), []byte(v.Roots))
}

// adoptIstioFiles lets a VM that ran the Istio agent join with the certificate that it already has.
func adoptIstioFiles(dir string) (*Certificate, error) {
	text, err := readFile(filepath.Join(dir, chainFile))
	if err != nil {
		return nil, err
	}
	chain, err := pki.ParseCertificates(text)
	if err != nil {
		return nil, err
	}
	ids := pki.IDs(chain[0])
	if len(ids) == 0 {
		return nil, fmt.Errorf("%s names no mesh identity", chainFile)
	}
	return newFileSource(dir).Fetch(context.Background(), ids[0].String())
}

// Enrolled returns what controlconn.Options.Enrolled needs, or nothing if the certificate is not kept on disk.
func (s *Store) Enrolled() (*tls.Certificate, []*x509.Certificate) {
	if disk, ok := s.source.(*diskSource); ok {
		return disk.enrolled()
	}
	return nil, nil
}
