package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	// Fabric names the host that runs Kubernetes' control plane.
	Fabric = "fabric"
	// FabricIP is the fabric's address on its bridge br0, in 10.200.0.0/24.
	// Nodes and pods can reach it.
	FabricIP = "10.200.0.1"
)

// ErrForeign is returned by what works only on a cluster that Start made.
var ErrForeign = errors.New("not possible on a cluster that a kubeconfig names")

// A Cluster is a running Kubernetes cluster, used as its administrator.
type Cluster struct {
	// Dir holds the state and the daemons' logs. It is empty for a foreign cluster.
	Dir string
	// Kubeconfig is the path of a kubeconfig for programs that run by Command.
	Kubeconfig string
	// Config and Client work from the caller's own network.
	Config *rest.Config
	Client kubernetes.Interface

	netns       string    // path of the fabric's network namespace
	guard       *exec.Cmd // takes the cluster down when lifeline closes
	lifeline    io.Closer
	imageLoader string
}

// Attach uses the running cluster whose state is in dir. Close leaves it running.
func Attach(ctx context.Context, dir string) (*Cluster, error) {
	c := &Cluster{Dir: dir}
	if err := c.connect(ctx); err != nil {
		return nil, fmt.Errorf("no cluster runs in %s: %w", dir, err)
	}
	return c, nil
}

// FromKubeconfig uses the cluster of a kubeconfig's current context. imageLoader
// is a shell command that makes the image archive "$1" available to its nodes.
func FromKubeconfig(path, imageLoader string) (*Cluster, error) {
	c := &Cluster{Kubeconfig: path, imageLoader: imageLoader}
	return c, c.makeClient()
}

// Foreign reports whether the cluster came from FromKubeconfig.
func (c *Cluster) Foreign() bool { return c.Dir == "" }

// Close takes down a cluster that this process started without Options.Keep.
func (c *Cluster) Close() error {
	guard := c.guard
	if guard == nil {
		return nil
	}
	c.guard = nil
	c.lifeline.Close()
	if err := guard.Wait(); err != nil {
		return fmt.Errorf("taking down the cluster in %s: %w", c.Dir, err)
	}
	return nil
}

// Down ends the cluster and deletes its state, whoever started it.
func (c *Cluster) Down(ctx context.Context) error {
	_, err := c.script(ctx, "down")
	return err
}

func (c *Cluster) connect(ctx context.Context) error {
	pid, err := c.script(ctx, "pid_of", Fabric)
	if err != nil {
		return err
	}
	c.netns = "/proc/" + strings.TrimSpace(pid) + "/ns/net"
	c.Kubeconfig = filepath.Join(c.Dir, "pki", "admin.conf")
	return c.makeClient()
}

func (c *Cluster) makeClient() error {
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	if !c.Foreign() {
		config.Dial = c.DialContext
		config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	}
	c.Config = config
	c.Client, err = kubernetes.NewForConfig(config)
	return err
}

// Await calls check until it returns nil. After five minutes, or when ctx ends,
// it gives up and returns check's last error.
func Await(ctx context.Context, what string, check func(context.Context) error) error {
	wait := expect.Wait{Limit: 5 * time.Minute, Pauses: pace.Backoff{First: 50 * time.Millisecond, Max: 500 * time.Millisecond}}
	return wait.Poll(ctx, what, check)
}

// tail returns the end of a log file, for error messages.
func tail(path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		return err.Error()
	}
	return string(data[max(0, len(data)-2000):])
}
