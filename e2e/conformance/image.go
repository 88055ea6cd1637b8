package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/tools/image"
)

const (
	repository = "localhost/conformance"
	// registries makes the tests ask for their images in repository, so that no node pulls one.
	registries = "promoterE2eRegistry: " + repository + "\ngcRegistry: " + repository + "\n"
)

// loadImages puts one root file system on the nodes, under the name of each image that the cases use.
func loadImages(ctx context.Context, c *lab.Cluster, s suite) error {
	porter := filepath.Join(s.source, "test/images/agnhost/porter")
	files := map[string]string{
		"/agnhost":       s.path("agnhost"),
		"/localhost.crt": filepath.Join(porter, "localhost.crt"),
		"/localhost.key": filepath.Join(porter, "localhost.key"),
	}
	for path, text := range map[string]string{
		"/entrypoint":        "#!/bin/sh\nexec /agnhost \"${@:-pause}\"\n",
		"/etc/nsswitch.conf": "hosts: files dns\n",
	} {
		files[path] = s.path(filepath.Base(path))
		if err := os.WriteFile(files[path], []byte(text), 0o644); err != nil {
			return err
		}
	}
	programs := map[string]string{"/bin/sh": "bash", "/bin/nc": "nc.openbsd", "/coredns": "coredns"}
	for _, name := range []string{
		"cat", "curl", "date", "dig", "false", "getent", "grep", "hostname", "nslookup", "seq", "sleep", "ss", "tail", "timeout", "wget",
	} {
		programs["/bin/"+name] = name
	}
	for path, name := range programs {
		program, err := exec.LookPath(name)
		if err != nil {
			return fmt.Errorf("making the tests' image: %w; `make conformance` installs what it needs", err)
		}
		files[path] = program
		libraries, _ := exec.CommandContext(ctx, "ldd", program).Output() // it fails on a static program
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
			files[library] = library
		}
	}
	return c.LoadImage(ctx, image.Image{Files: files, Entrypoint: []string{"/entrypoint"}},
		repository+"/agnhost:2.56", repository+"/busybox:1.37.0-1", repository+"/jessie-dnsutils:1.7", repository+"/pause:3.10.1")
}
