package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/kube/manifests"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// loadManifests reads directories, files, pipes, and for "-" standard input.
func loadManifests(ctx context.Context, paths []string, stdin io.Reader, namespace string) (manifests.Snapshot, error) {
	paths = slices.Clone(paths)
	var copies []string // each followed by its stream's name
	for i, path := range paths {
		name, open := path, func() (io.ReadCloser, error) { return os.Open(path) }
		switch info, err := os.Stat(path); {
		case path == "":
			return nil, errors.New("-f needs a directory, a file or -")
		case path == "-":
			name, open = "standard input", func() (io.ReadCloser, error) { return io.NopCloser(stdin), nil }
		case err != nil || info.Mode()&os.ModeNamedPipe == 0:
			continue
		}
		copied, err := copyStream(ctx, open)
		if err != nil {
			return nil, fmt.Errorf("reading %s: %w", name, err)
		}
		defer os.Remove(copied)
		paths[i], copies = copied, append(copies, copied, name)
	}
	snapshot, err := manifests.LoadApplied(namespace, paths...)
	if err != nil {
		return nil, errors.New(strings.NewReplacer(copies...).Replace(err.Error()))
	}
	return snapshot, nil
}

// copyStream returns a file that the caller removes.
func copyStream(ctx context.Context, open func() (io.ReadCloser, error)) (string, error) {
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
		return "", err
	}
	file, err := os.CreateTemp("", "ambientctl-stdin-")
	if err != nil {
		return "", err
	}
	_, err = file.Write(data)
	if err := errors.Join(err, file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return file.Name(), nil
}

func explainManifests(ctx context.Context, paths []string, stdin io.Reader, meshConfig string, args []string, g *globals) (*explain.Explanation, error) {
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
	snapshot, err := loadManifests(ctx, paths, stdin, g.overrides.Context.Namespace)
	if err != nil {
		return nil, err
	}
	world, err := explain.NewWorld(options, explain.Assume(options, snapshot))
	if err != nil {
		return nil, err
	}
	return world.Explain(args[0], args[1], g.namespace())
}
