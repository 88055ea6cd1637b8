package identity

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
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
type fileSource struct {
	paths []string // key, chain, roots
}

func newFileSource(dir string) fileSource {
	names := []string{keyFile, chainFile, rootsFile}
	if _, err := os.Stat(filepath.Join(dir, "tls.key")); err == nil {
		names = []string{"tls.key", "tls.crt", "ca.crt"} // a mounted kubernetes.io/tls Secret
	}
	var s fileSource
	for _, name := range names {
		s.paths = append(s.paths, filepath.Join(dir, name))
	}
	return s
}

func (s fileSource) Fetch(_ context.Context, id string) (*Certificate, error) {
	var parts [3][]byte
	for i, path := range s.paths {
		var err error
		if parts[i], err = readFile(path); err != nil {
			return nil, err
		}
	}
	cert, err := parseCertificate(id, parts[0], parts[1], parts[2])
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Dir(s.paths[0]), err)
	}
	return cert, nil
}

func (s fileSource) Run(ctx context.Context, changed func()) {
	watchFiles(ctx, s.paths, changed)
}

// watchFiles calls changed at the start and after each change, until ctx ends. It polls, since that follows every
// way of replacing a file (symlink swaps, a directory that is mounted later) and needs no inotify instance.
func watchFiles(ctx context.Context, paths []string, changed func()) {
	last := make([]os.FileInfo, len(paths))
	differs := true
	pace.Every(ctx, pollInterval, func() {
		for i, path := range paths {
			info, _ := os.Stat(path)
			differs = differs || !sameFile(last[i], info)
			last[i] = info
		}
		if differs {
			changed()
		}
		differs = false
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
