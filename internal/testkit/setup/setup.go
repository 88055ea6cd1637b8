// Package setup gives a test the files and the running components that it needs.
package setup

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

// WriteFiles puts files in dir, which it makes if need be, and returns dir.
func WriteFiles(t testing.TB, dir string, files map[string][]byte) string {
	t.Helper()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	for name, data := range files {
		if err := atomicfile.Write(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Start runs a component until the test ends or stop is called.
func Start(t testing.TB, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("Run: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}
