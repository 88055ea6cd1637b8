package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/e2e/lab"
)

// A suite is what is built from Kubernetes' module.
type suite struct {
	dir    string // holds the programs suite and agnhost, and registries.yaml
	source string // of k8s.io/kubernetes
}

func buildSuite(ctx context.Context) (s suite, err error) {
	if s.dir, err = filepath.Abs(".cache/conformance"); err != nil {
		return s, err
	}
	fmt.Println("Building Kubernetes' tests. The first time takes several minutes.")
	// Optimising some 1,500 packages would take longer than it saves.
	const quick, small = "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"
	if _, err := inModule(ctx, "test", "-c", "-vet=off", quick, small, "-o", s.path("suite")); err != nil {
		return s, err
	}
	if _, err := inModule(ctx, "build", small, "-o", s.path("agnhost"), "./agnhost"); err != nil {
		return s, err
	}
	if s.source, err = inModule(ctx, "list", "-m", "-f", "{{.Dir}}", "k8s.io/kubernetes"); err != nil {
		return s, err
	}
	return s, os.WriteFile(s.path("registries.yaml"), []byte(registries), 0o644)
}

func (s suite) path(name string) string { return filepath.Join(s.dir, name) }

// inModule runs the go command in the suite's module.
func inModule(ctx context.Context, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = "e2e/conformance/suite", append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s in %s: %w", args[0], cmd.Dir, err)
	}
	return strings.TrimSpace(string(out)), nil
}

// list returns the name of every spec in the suite.
func (s suite) list(ctx context.Context) ([]string, error) {
	out, err := exec.CommandContext(ctx, s.path("suite"), "-list-tests").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("listing the specs: %w: %s", err, out)
	}
	var specs []string
	for _, match := range regexp.MustCompile(`(?m)^ +\S+:\d+: (.*)$`).FindAllStringSubmatch(string(out), -1) {
		specs = append(specs, match[1])
	}
	return specs, nil
}

// runAll leaves a log in logs for each case that ran to its end. A case that fails is no error.
func (s suite) runAll(ctx context.Context, c *lab.Cluster, cases []string, logs logDir, o options) error {
	if err := logs.forget(cases); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(max(1, o.parallel))
	for i, name := range cases {
		group.Go(func() error {
			start := time.Now()
			if err := s.runOne(ctx, c, name, logs.path(name), o.timeout); err != nil {
				return err
			}
			fmt.Printf("%3d/%d %-7s %4.0fs %s\n", i+1, len(cases), logs.outcome(name), time.Since(start).Seconds(), name)
			return nil
		})
	}
	return group.Wait()
}

// runOne gives the case a process of its own, because Ginkgo's time limit covers a whole run.
func (s suite) runOne(ctx context.Context, c *lab.Cluster, name, logPath string, limit time.Duration) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	log, err := os.Create(logPath + ".part")
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := c.Command(ctx, s.path("suite"), "-kubeconfig="+c.Kubeconfig, "-provider=skeleton", "-num-nodes=2",
		"-dump-logs-on-failure=false", "-disable-log-dump",
		"-ginkgo.focus="+focus(name), "-ginkgo.timeout="+limit.String(), "-ginkgo.v", "-ginkgo.no-color", "-ginkgo.silence-skips")
	cmd.Env = append(cmd.Env, "KUBE_TEST_REPO_LIST="+s.path("registries.yaml"))
	cmd.Stdout, cmd.Stderr = log, log
	// An interrupted case deletes its namespaces.
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 30 * time.Second
	err = cmd.Run()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		return fmt.Errorf("running %q: %w", name, err)
	}
	return os.Rename(log.Name(), logPath)
}
