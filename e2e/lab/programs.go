package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Check says exactly why this machine cannot run the cluster, if it cannot.
func Check(opts Options) error {
	if os.Geteuid() != 0 {
		return errors.New("a cluster made of namespaces needs root")
	}
	programs := []string{"bash", "etcd", "ip", "kube-apiserver", "kubectl", "nsenter", "openssl", "sysctl", "unshare"}
	if opts.Controllers || !opts.APIOnly {
		programs = append(programs, "kube-controller-manager")
	}
	if !opts.APIOnly {
		if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
			return errors.New("nodes made of namespaces need cgroup v1 or hybrid, and this machine has cgroup v2: " +
				"start Docker or Podman, and `make e2e` uses kind")
		}
		programs = append(programs, "containerd", "containerd-shim-runc-v2", "conntrack", "coredns", "ctr", "findmnt", "go",
			"iptables", "kube-proxy", "kube-scheduler", "kubelet", "nft", "runc", filepath.Join(cniDir(), "bridge"))
		peers, err := opts.Platform.programs()
		if err != nil {
			return err
		}
		programs = append(programs, peers...)
	}
	if missing := slices.DeleteFunc(programs, installed); len(missing) > 0 {
		return fmt.Errorf("missing programs: %s; `make e2e` installs them, or see e2e/README.md", strings.Join(missing, ", "))
	}
	return nil
}

func installed(program string) bool {
	if filepath.IsAbs(program) {
		_, err := os.Stat(program)
		return err == nil
	}
	return slices.ContainsFunc(filepath.SplitList(searchPath()), func(dir string) bool {
		_, err := exec.LookPath(filepath.Join(dir, program))
		return err == nil
	})
}

func searchPath() string { return os.Getenv("PATH") + ":/usr/sbin:/sbin" }

// cniDir is where the reference CNI plugins are.
func cniDir() string { return cmp.Or(os.Getenv("CNI_PLUGINS_DIR"), "/usr/lib/cni") }

// Build compiles static Linux programs of this module, such as "cmd/ambientd",
// into dir. The working directory must be inside the module.
func Build(ctx context.Context, dir string, programs ...string) error {
	args := []string{"build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir + "/"}
	for _, p := range programs {
		args = append(args, "github.com/ambientd/ambientd/"+p)
	}
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux")
	_, err := output(cmd)
	return err
}
