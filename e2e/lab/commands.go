package lab

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Command returns a command that runs in the fabric's network with KUBECONFIG
// set. Its process is the program itself, so signals reach it. To add to its
// environment, append to cmd.Env.
func (c *Cluster) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	if !c.Foreign() {
		name, args = filepath.Join(c.Dir, "lab.sh"), append([]string{"run", name}, args...)
	}
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.Kubeconfig)
	return cmd
}

// Kubectl runs kubectl and returns its standard output.
func (c *Cluster) Kubectl(ctx context.Context, args ...string) (string, error) {
	return output(c.Command(ctx, "kubectl", args...))
}

// Helm runs helm and returns its standard output.
func (c *Cluster) Helm(ctx context.Context, args ...string) (string, error) {
	return output(c.Command(ctx, "helm", args...))
}

// Apply applies YAML documents on the server side.
func (c *Cluster) Apply(ctx context.Context, manifests string) error {
	cmd := c.Command(ctx, "kubectl", "apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-")
	cmd.Stdin = strings.NewReader(manifests)
	_, err := output(cmd)
	return err
}

func (c *Cluster) script(ctx context.Context, args ...string) (string, error) {
	if c.Foreign() {
		return "", ErrForeign
	}
	return output(exec.CommandContext(ctx, filepath.Join(c.Dir, "lab.sh"), args...))
}

// output runs cmd. A failure's error holds the command line and its standard error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), err
}
