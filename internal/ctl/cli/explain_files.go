package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/kube/manifests"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// loadManifests reads a directory, a file, a pipe, or for "-" standard input.
func loadManifests(ctx context.Context, path string, stdin io.Reader, namespace string) (manifests.Snapshot, error) {
	switch info, err := os.Stat(path); {
	case path == "":
		return nil, errors.New("-f needs a directory, a file or -")
	case path == "-":
		return loadStream(ctx, func() (io.ReadCloser, error) { return io.NopCloser(stdin), nil }, "standard input", namespace)
	case err != nil || info.Mode()&os.ModeNamedPipe == 0:
		return manifests.LoadApplied(path, namespace)
	}
	return loadStream(ctx, func() (io.ReadCloser, error) { return os.Open(path) }, path, namespace)
}

func loadStream(ctx context.Context, open func() (io.ReadCloser, error), name, namespace string) (manifests.Snapshot, error) {
	data, err := pace.Abandonable(ctx, func() ([]byte, error) {
		stream, err := open()
		if err != nil {
			return nil, err
		}
		defer stream.Close()
		// The loader refuses a file long before this size.
		return io.ReadAll(io.LimitReader(stream, 256<<20))
	})
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	file, err := os.CreateTemp("", "ambientctl-stdin-")
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err := errors.Join(err, file.Close()); err != nil {
		return nil, fmt.Errorf("keeping %s: %w", name, err)
	}
	snapshot, err := manifests.LoadApplied(file.Name(), namespace)
	if err != nil {
		return nil, errors.New(strings.ReplaceAll(err.Error(), file.Name(), name))
	}
	return snapshot, nil
}

func explainManifests(ctx context.Context, path string, stdin io.Reader, meshConfig string, args []string, g *globals) (*explain.Explanation, error) {
	options := translate.Options{DryRunPolicies: true}
	if meshConfig != "" {
		data, err := os.ReadFile(meshConfig)
		if err == nil {
			err = options.ReadMeshConfig(data)
		}
		if err != nil {
			return nil, fmt.Errorf("--mesh-config: %w", err)
		}
	}
	snapshot, err := loadManifests(ctx, path, stdin, g.overrides.Context.Namespace)
	if err != nil {
		return nil, err
	}
	world, err := explain.NewWorld(options, explain.Assume(options, snapshot))
	if err != nil {
		return nil, err
	}
	return world.Explain(args[0], args[1], g.namespace())
}
