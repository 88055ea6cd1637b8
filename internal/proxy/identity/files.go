package identity

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

// The names under which Istio keeps a workload's certificate.
const (
	keyFile   = "key.pem"
	chainFile = "cert-chain.pem"
	rootsFile = "root-cert.pem"
)

const (
	maxFileSize  = 16 << 20
	pollInterval = 500 * time.Millisecond
)

// fileSource serves the certificate that something else keeps in a directory.
type fileSource struct{ key, chain, roots string }

func newFileSource(dir string) fileSource {
	in := func(name string) string { return filepath.Join(dir, name) }
	if _, err := os.Stat(in("tls.key")); err == nil {
		return fileSource{in("tls.key"), in("tls.crt"), in("ca.crt")} // a mounted kubernetes.io/tls Secret
	}
	return fileSource{in(keyFile), in(chainFile), in(rootsFile)}
}

func (s fileSource) Fetch(_ context.Context, id string) (*Certificate, error) {
	key, keyErr := readFile(s.key)
	chain, chainErr := readFile(s.chain)
	roots, rootsErr := readFile(s.roots)
	if err := cmp.Or(keyErr, chainErr, rootsErr); err != nil {
		return nil, err
	}
	cert, err := parseCertificate(id, key, chain, roots)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Dir(s.key), err)
	}
	return cert, nil
}

func (s fileSource) Run(ctx context.Context, changed func()) {
	watchFiles(ctx, []string{s.key, s.chain, s.roots}, changed)
}

// watchFiles calls changed at the start and after each change, until ctx ends. It polls, since that follows every
// way of replacing a file (symlink swaps, a directory that is mounted later) and needs no inotify instance.
func watchFiles(ctx context.Context, paths []string, changed func()) {
	var last []os.FileInfo
	pace.Every(ctx, pollInterval, func() {
		now := make([]os.FileInfo, len(paths))
		for i, path := range paths {
			now[i], _ = os.Stat(path)
		}
		if !slices.EqualFunc(last, now, sameFile) {
			changed()
		}
		last = now
	})
}

func sameFile(a, b os.FileInfo) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileSize>>20)
	}
	return data, err
}
