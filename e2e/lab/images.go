package lab

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/tools/image"
)

// ProbeImage holds the test client and server, e2e/cmd/probe, as /probe, which
// is also its entry point. A cluster that Start made has it on both nodes.
const ProbeImage = "localhost/probe:lab"

// LoadImage puts an image on every node, under each of the names.
func (c *Cluster) LoadImage(ctx context.Context, img image.Image, names ...string) error {
	archive, err := os.CreateTemp("", "ambientd-image-*.tar")
	if err != nil {
		return err
	}
	defer os.Remove(archive.Name())
	img.Arch = runtime.GOARCH
	err = image.Archive{Names: names, Images: []image.Image{img}, Uncompressed: true}.Write(archive)
	if err := errors.Join(err, archive.Close()); err != nil {
		return err
	}
	if c.Foreign() {
		if c.imageLoader == "" {
			return errors.New("no command is set that loads an image into this cluster")
		}
		_, err := output(exec.CommandContext(ctx, "sh", "-c", c.imageLoader, "sh", archive.Name()))
		return err
	}
	var group errgroup.Group
	for _, node := range labNodes {
		group.Go(func() error { return c.importImage(ctx, node, archive.Name(), names) })
	}
	return group.Wait()
}

func (c *Cluster) importImage(ctx context.Context, node, archive string, names []string) error {
	f, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer f.Close()
	cmd := exec.CommandContext(ctx, filepath.Join(c.Dir, "lab.sh"), append([]string{"load", node}, names...)...)
	cmd.Stdin = f
	_, err = output(cmd)
	return err
}

// LoadProbe builds ProbeImage and puts it on every node.
func (c *Cluster) LoadProbe(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "ambientd-probe-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := Build(ctx, dir, "e2e/cmd/probe"); err != nil {
		return err
	}
	// With no arguments the probe only waits, so it is the nodes' sandbox image too.
	program := filepath.Join(dir, "probe")
	return c.LoadImage(ctx, image.Image{Files: map[string]string{"/probe": program}, Entrypoint: []string{"/probe"}}, ProbeImage)
}
