//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/tools/image"
)

// shared is the one cluster that all the tests use, one after another. Each test
// installs what it needs, so any can run alone.
var shared struct {
	once    sync.Once
	err     error
	cluster *lab.Cluster
	nodes   []string // the two that test pods run on
	tag     string   // of the image; tag+"-next" names the same one
	full    bool     // the chart is installed with the preset "full"
}

func TestMain(m *testing.M) {
	status := m.Run()
	if c := shared.cluster; c != nil {
		if c.Foreign() {
			_, _ = c.Helm(context.Background(), "uninstall", release, "-n", system) // it may be gone
			_, _ = c.Kubectl(context.Background(), "delete", "namespace", tools, "--wait=false")
		}
		if err := c.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	os.Exit(status)
}

// A cluster is the shared cluster as one test sees it. Its methods fail that test.
type cluster struct {
	*lab.Cluster
	t            *testing.T
	ctx          context.Context
	node1, node2 string
}

func useCluster(t *testing.T) *cluster {
	t.Helper()
	ctx := context.WithoutCancel(t.Context()) // clean-ups use it too
	shared.once.Do(func() { shared.err = setUp(ctx) })
	if shared.err != nil {
		t.Fatal(shared.err)
	}
	return &cluster{shared.cluster, t, ctx, shared.nodes[0], shared.nodes[1]}
}

// useLab is useCluster for tests that control the machines or run Istio beside them.
func useLab(t *testing.T) *cluster {
	t.Helper()
	if os.Getenv("AMBIENTD_E2E_KUBECONFIG") != "" {
		t.Skip("needs the cluster made of namespaces, and AMBIENTD_E2E_KUBECONFIG names another")
	}
	return useCluster(t)
}

func setUp(ctx context.Context) (err error) {
	var c *lab.Cluster
	kubeconfig, dir := os.Getenv("AMBIENTD_E2E_KUBECONFIG"), os.Getenv("AMBIENTD_E2E_LAB")
	switch {
	case kubeconfig != "":
		c, err = lab.FromKubeconfig(kubeconfig, os.Getenv("AMBIENTD_E2E_LOAD_IMAGE"))
	case dir != "":
		c, err = lab.Attach(ctx, dir)
	default:
		c, err = lab.Start(ctx, lab.Options{ProxyMode: os.Getenv("AMBIENTD_E2E_PROXY_MODE")})
	}
	if err != nil {
		return err
	}
	shared.cluster = c
	if kubeconfig != "" || dir != "" {
		if err := c.LoadProbe(ctx); err != nil {
			return err
		}
	}
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: "kubernetes.io/os=linux"})
	if err != nil {
		return err
	}
	for _, node := range nodes.Items {
		if len(node.Spec.Taints) == 0 {
			shared.nodes = append(shared.nodes, node.Name)
		}
	}
	if len(shared.nodes) < 2 {
		return errors.New("the tests need two Linux nodes with no taints")
	}
	return errors.Join(loadAmbientd(ctx, c), c.Apply(ctx, observers))
}

// loadAmbientd tags the image by its content, so that a reused cluster runs the newest build.
func loadAmbientd(ctx context.Context, c *lab.Cluster) error {
	img := image.Ambientd("../bin", "", "e2e")
	var sums []string
	for _, path := range img.Files {
		data, err := os.ReadFile(path)
		if err != nil {
			return fmt.Errorf("run `make build` first: %w", err)
		}
		sums = append(sums, fmt.Sprintf("%.3x", sha256.Sum256(data)))
	}
	slices.Sort(sums)
	shared.tag = strings.Join(sums, "")
	return c.LoadImage(ctx, img, "localhost/ambientd:"+shared.tag, "localhost/ambientd:"+shared.tag+"-next")
}

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.fatalf("%v", err)
	}
}

// fatalf fails the test, and first shows the cluster while it is still in its bad state.
func (c *cluster) fatalf(format string, args ...any) {
	c.t.Helper()
	for _, command := range [][]string{
		{"get", "pods", "-A", "-o", "wide", "--field-selector=status.phase!=Succeeded"},
		{"get", "events", "-A", "--field-selector=type=Warning", "--sort-by=.lastTimestamp"},
		{"logs", "-n", system, "-l", "istio.io/dataplane-mode=none", "--prefix", "--tail=10", "--ignore-errors"},
	} {
		out, _ := c.Kubectl(c.ctx, append(command, "--request-timeout=20s")...) // show what there is
		lines := strings.Split(out, "\n")
		if command[1] == "events" {
			lines = lines[max(0, len(lines)-15):]
		}
		c.t.Log(strings.Join(lines, "\n"))
	}
	c.t.Fatalf(format, args...)
}

func (c *cluster) await(what string, check func() error) {
	c.t.Helper()
	c.must(lab.Await(c.ctx, what, func(context.Context) error { return check() }))
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	out, err := c.Kubectl(c.ctx, args...)
	c.must(err)
	return out
}

func (c *cluster) inNode(node, script string) string {
	c.t.Helper()
	out, err := c.InNode(c.ctx, node, "bash", "-ec", script)
	c.must(err)
	return out
}

func (c *cluster) pods(namespace, selector string) ([]corev1.Pod, error) {
	list, err := c.Client.CoreV1().Pods(namespace).List(c.ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// podOn waits for a node's one ready pod that matches.
func (c *cluster) podOn(node, namespace, selector string) (found *corev1.Pod) {
	c.t.Helper()
	c.await(selector+" on "+node, func() error {
		pods, err := c.pods(namespace, selector)
		for _, pod := range pods {
			if pod.Spec.NodeName == node && ready(&pod) {
				found = &pod
				return nil
			}
		}
		return errors.Join(err, errors.New("none is ready"))
	})
	return found
}

func ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
