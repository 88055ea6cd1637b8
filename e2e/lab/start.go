package lab

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

//go:embed scripts
var scripts embed.FS

// Options say what Start makes. The zero value is the two-node cluster.
type Options struct {
	// APIOnly leaves out the nodes, the scheduler and the controller manager.
	// Nothing then makes ServiceAccounts or EndpointSlices, or sets a pod's status.
	APIOnly bool
	// Controllers adds the controller manager to an APIOnly cluster.
	Controllers bool
	// ProxyMode is kube-proxy's: nftables (the default) or iptables.
	ProxyMode string
	// Platform chooses the nodes' runtime and pod network.
	Platform Platform
	// Dir is the state directory, which must not exist. The default is a temporary one.
	Dir string
	// Keep leaves the cluster running after Close and after this process ends.
	Keep bool
}

// New starts a cluster that ends with the test. It skips the test on a machine
// that cannot run one, except in CI.
func New(t testing.TB, opts Options) *Cluster {
	t.Helper()
	if err := Check(opts); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	c, err := Start(t.Context(), opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	return c
}

// Start makes a cluster and returns when it is ready. Unless opts.Keep is set,
// the cluster ends with Close or with this process, however that ends.
func Start(ctx context.Context, opts Options) (*Cluster, error) {
	if err := Check(opts); err != nil {
		return nil, err
	}
	dir, err := makeStateDir(opts)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Dir: dir}
	if err := c.start(ctx, opts); err != nil {
		return nil, errors.Join(err, c.Down(context.WithoutCancel(ctx)), c.Close())
	}
	return c, nil
}

func makeStateDir(opts Options) (dir string, err error) {
	if opts.Dir == "" {
		dir, err = os.MkdirTemp("", "ambientd-lab-")
	} else if dir, err = filepath.Abs(opts.Dir); err == nil {
		err = os.Mkdir(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("making the cluster's state directory: %w", err)
	}
	files, err := fs.Sub(scripts, "scripts")
	if err != nil {
		return "", err
	}
	nodes, controllers := "node1 node2", 1
	if opts.APIOnly {
		nodes = ""
		if !opts.Controllers {
			controllers = 0
		}
	}
	settings := fmt.Sprintf("export PATH=%s\nNODES=(%s)\nCONTROLLERS=%d\nPROXY_MODE=%s\nCNI_DIR=%s\n",
		quote(searchPath()), nodes, controllers, quote(cmp.Or(opts.ProxyMode, "nftables")), quote(cniDir()))
	return dir, errors.Join(
		os.CopyFS(dir, files),
		os.Chmod(filepath.Join(dir, "lab.sh"), 0o700),
		os.WriteFile(filepath.Join(dir, "settings"), []byte(settings+opts.Platform.settings()), 0o600))
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

func (c *Cluster) start(ctx context.Context, opts Options) error {
	if !opts.Keep {
		if err := c.startGuard(); err != nil {
			return err
		}
	}
	if _, err := c.script(ctx, "up"); err != nil {
		return err
	}
	if err := c.connect(ctx); err != nil {
		return err
	}
	if err := c.AwaitAPIServer(ctx); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(c.Dir, "api-ready"), nil, 0o600); err != nil || opts.APIOnly {
		return err
	}
	if err := c.defineKinds(ctx, opts.Platform); err != nil {
		return err
	}
	return c.startNodes(ctx)
}

func (c *Cluster) startGuard() error {
	guard := exec.Command(filepath.Join(c.Dir, "lab.sh"), "guard")
	guard.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of the terminal's ^C
	lifeline, err := guard.StdinPipe()
	if err != nil {
		return err
	}
	if err := guard.Start(); err != nil {
		return err
	}
	c.guard, c.lifeline = guard, lifeline
	return nil
}

// AwaitAPIServer returns when the API server is ready.
func (c *Cluster) AwaitAPIServer(ctx context.Context) error {
	err := Await(ctx, "the API server", func(ctx context.Context) error {
		return c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
	if err != nil && !c.Foreign() {
		return fmt.Errorf("%w\n%s", err, tail(c.LogPath(Fabric, "kube-apiserver")))
	}
	return err
}

func (c *Cluster) startNodes(ctx context.Context) error {
	for _, node := range labNodes {
		if err := os.WriteFile(c.NodePath(node, "/lab/go"), nil, 0o600); err != nil {
			return err
		}
	}
	if err := c.LoadProbe(ctx); err != nil {
		return err
	}
	if err := c.Expose(ctx, "kube-system", "kube-dns", "10.96.0.10",
		corev1.ServicePort{Name: "dns", Port: 53, Protocol: corev1.ProtocolUDP},
		corev1.ServicePort{Name: "dns-tcp", Port: 53, Protocol: corev1.ProtocolTCP}); err != nil {
		return err
	}
	for _, node := range labNodes {
		if err := c.awaitNode(ctx, node); err != nil {
			return fmt.Errorf("%w\n%s", err, tail(c.LogPath(node, "kubelet")))
		}
	}
	return Await(ctx, "the default service account", func(ctx context.Context) error {
		_, err := c.Client.CoreV1().ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func (c *Cluster) awaitNode(ctx context.Context, name string) error {
	return Await(ctx, name, func(ctx context.Context) error {
		node, err := c.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		// A new node is tainted until it is Ready.
		if len(node.Spec.Taints) > 0 {
			return fmt.Errorf("it has the taint %s", node.Spec.Taints[0].Key)
		}
		_, err = c.InNode(ctx, name, "timeout", "1", "bash", "-c", ": </dev/tcp/10.96.0.1/443")
		return err
	})
}
