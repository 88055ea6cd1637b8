// Command conformance runs Kubernetes' own network tests without the mesh and
// then with it, and fails on any difference. `make conformance` calls it from
// the root of the repository.
//
//  1. It builds the tests and agnhost from the module in suite/ (suite.go).
//  2. It picks the cases of cases.txt, and no others (cases.go).
//  3. It puts the tests' images on the nodes (image.go).
//  4. It runs the cases, installs the chart, and runs them again (mesh.go).
//  5. It compares the two logs of each case (report.go).
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/e2e/lab"
)

type options struct {
	filter   string
	platform string
	backend  string
	out      string
	parallel int
	timeout  time.Duration
	reuse    bool
	only     string
}

func main() {
	o := options{backend: cmp.Or(os.Getenv("AMBIENTD_TEST_BACKEND"), "nftables")}
	flag.StringVar(&o.filter, "run", "", "run only the cases whose names match this regular expression")
	flag.StringVar(&o.platform, "platform", "", "the platform of a new lab, such as kube-router")
	flag.StringVar(&o.out, "out", ".cache/conformance/logs", "the directory for the cases' logs")
	flag.IntVar(&o.parallel, "parallel", 6, "how many cases run at once")
	flag.DurationVar(&o.timeout, "timeout", 15*time.Minute, "the limit for one case")
	flag.BoolVar(&o.reuse, "reuse", false, "do not repeat the cases that -out shows to pass without the mesh")
	flag.StringVar(&o.only, "only", "", "make only the run \"without\" or \"with\" the mesh")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) (err error) {
	if !slices.Contains([]string{"", "without", "with"}, o.only) {
		return fmt.Errorf("-only is %q, and must be without or with", o.only)
	}
	s, err := buildSuite(ctx)
	if err != nil {
		return err
	}
	specs, err := s.list(ctx)
	if err != nil {
		return err
	}
	cases, err := pickCases(allowList, specs, o.filter)
	if err != nil {
		return err
	}
	c, err := useCluster(ctx, lab.Platform(o.platform))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if err := loadImages(ctx, c, s); err != nil {
		return err
	}

	without, with := logDir(filepath.Join(o.out, "without")), logDir(filepath.Join(o.out, o.backend))
	pending := cases
	if o.only == "with" {
		pending = nil
	} else if o.reuse {
		pending = slices.DeleteFunc(slices.Clone(cases), func(name string) bool { return without.outcome(name) == passed })
	}
	fmt.Printf("Without the mesh: %d of %d cases to run\n", len(pending), len(cases))
	if err := uninstallMesh(ctx, c); err != nil {
		return err
	}
	pods, err := watchPods(ctx, c, func() error { return s.runAll(ctx, c, pending, without, o) })
	if err := errors.Join(err, pods.checkNoneEnrolled()); err != nil || o.only == "without" {
		return err
	}

	fmt.Printf("With the mesh, on %s: %d cases to run\n", o.backend, len(cases))
	if err := installMesh(ctx, c, o.backend); err != nil {
		return err
	}
	if c.Foreign() { // a lab keeps its mesh, for a look at the logs
		defer func() { err = errors.Join(err, uninstallMesh(context.WithoutCancel(ctx), c)) }()
	}
	pods, err = watchPods(ctx, c, func() error { return s.runAll(ctx, c, cases, with, o) })
	fmt.Printf("%d pods of the tests were enrolled\n", len(pods.enrolled))
	return errors.Join(err, report(os.Stdout, cases, without, with), pods.checkAllEnrolled())
}

// useCluster chooses as the end-to-end tests do.
func useCluster(ctx context.Context, platform lab.Platform) (*lab.Cluster, error) {
	kubeconfig, dir := os.Getenv("AMBIENTD_E2E_KUBECONFIG"), os.Getenv("AMBIENTD_E2E_LAB")
	switch {
	case kubeconfig == "" && dir == "":
		return lab.Start(ctx, lab.Options{Platform: platform, ProxyMode: os.Getenv("AMBIENTD_E2E_PROXY_MODE")})
	case platform != "":
		return nil, errors.New("-platform is for a new lab, and this run uses a cluster that exists")
	case kubeconfig != "":
		return lab.FromKubeconfig(kubeconfig, os.Getenv("AMBIENTD_E2E_LOAD_IMAGE"))
	default:
		return lab.Attach(ctx, dir)
	}
}
