package kube

import (
	"context"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const podYAML = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\n  namespace: shop\nspec:\n  nodeName: n1\n"

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	expect.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
	expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
}

// machine is a manifest directory and a state directory that several programs share.
type machine struct {
	*testing.T
	dir, state string
}

func newMachine(t *testing.T) machine {
	t.Parallel()
	m := machine{t, t.TempDir(), t.TempDir()}
	write(t, m.dir, "pod.yaml", podYAML)
	return m
}

func (m machine) start(writer string) *Client {
	m.Helper()
	c, err := New(Config{Manifests: m.dir, StateDir: m.state, Writer: writer})
	expect.NoError(m, err)
	ctx, stop := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := c.Run(ctx); err != nil {
			m.Error(err)
		}
	})
	m.Cleanup(func() { stop(); wg.Wait() })
	return c
}

func (m machine) awaitPod(pods *Informer[*corev1.Pod], what string, met func(*corev1.Pod) bool) (pod *corev1.Pod) {
	m.Helper()
	expect.Eventually(m, what, func() (ok bool) {
		pod, ok = pods.Get("shop", "web")
		return ok && met(pod)
	})
	return pod
}

func anyPod(*corev1.Pod) bool { return true }

func annotate(value *string) Metadata { return Metadata{Annotations: map[string]*string{"a": value}} }

func TestWritersSeeEachOtherAndManifestsStayUntouched(t *testing.T) {
	m := newMachine(t)
	agent, sandbox := m.start("agent"), m.start("sandbox")
	pods := Watch(m.start("reader"), resource.Pods, resource.Filter{})
	pod := m.awaitPod(pods, "the pod is listed", anyPod)

	expect.NoError(m, agent.PatchPod(t.Context(), "shop", "web", pod.UID, annotate(new("1"))))
	expect.NoError(m, PatchStatus(t.Context(), sandbox, resource.Pods, pod, corev1.PodStatus{PodIP: "10.0.0.1"}))
	m.awaitPod(pods, "both writes show", func(p *corev1.Pod) bool { return p.Annotations["a"] == "1" && p.Status.PodIP == "10.0.0.1" })
	if data, _ := os.ReadFile(filepath.Join(m.dir, "pod.yaml")); string(data) != podYAML {
		t.Errorf("the manifest became %q", data)
	}

	write(t, m.dir, "pod.yaml", podYAML+"  hostname: h\n")
	expect.NoError(m, agent.PatchPod(t.Context(), "shop", "web", pod.UID, annotate(nil)))
	m.awaitPod(pods, "the edit and the removal show, and the status stays", func(p *corev1.Pod) bool {
		return len(p.Annotations) == 0 && p.Spec.Hostname == "h" && p.Status.PodIP == "10.0.0.1"
	})
	listed, err := List(t.Context(), m.start("newcomer"), resource.Pods, resource.Filter{})
	expect.NoError(m, err)
	if ip := listed[0].Status.PodIP; ip != "10.0.0.1" {
		t.Errorf("a new reader sees pod IP %q", ip)
	}
}

func TestEvictedPodIsReplacedAndOldWritesMissIt(t *testing.T) {
	m := newMachine(t)
	c := m.start("agent")
	pods := Watch(c, resource.Pods, resource.Filter{})
	changes := make(chan [2]*corev1.Pod, 10)
	pods.OnChange(func(old, updated *corev1.Pod) {
		if old == nil || updated == nil {
			changes <- [2]*corev1.Pod{old, updated}
		}
	})
	old := (<-changes)[1]
	expect.NoError(m, m.start("other").PatchPod(t.Context(), "shop", "web", old.UID, annotate(new("1"))))
	expect.NoError(m, c.Evict(t.Context(), old))
	gone, successor := (<-changes)[0], (<-changes)[1]
	if gone.UID != old.UID || successor.UID == old.UID || len(successor.Annotations) > 0 {
		t.Errorf("%s was removed, and %s came with annotations %v", gone.UID, successor.UID, successor.Annotations)
	}
	if err := c.PatchPod(t.Context(), "shop", "web", old.UID, annotate(new("2"))); !apierrors.IsConflict(err) {
		t.Errorf("a write for the old pod gave %v", err)
	}
}

func TestPodThatComesBackStartsClean(t *testing.T) {
	m := newMachine(t)
	c := m.start("agent")
	pods := Watch(c, resource.Pods, resource.Filter{Node: "n1"})
	expect.NoError(m, c.PatchPod(t.Context(), "shop", "web", m.awaitPod(pods, "the pod is listed", anyPod).UID, annotate(new("1"))))
	expect.NoError(m, os.Remove(filepath.Join(m.dir, "pod.yaml")))
	expect.Eventually(m, "the pod is gone", func() bool { return len(pods.List()) == 0 })
	write(t, m.dir, "new/dir/pod.yaml", podYAML)
	if pod := m.awaitPod(pods, "the pod is back", anyPod); len(pod.Annotations) > 0 {
		t.Errorf("it has annotations %v", pod.Annotations)
	}
	write(t, m.dir, "new/dir/pod.yaml", strings.Replace(podYAML, "n1", "n2", 1))
	expect.Eventually(m, "the pod has left the filter", func() bool { return len(pods.List()) == 0 })
}

func TestLastGoodVersionOutlivesABrokenFileAndARestart(t *testing.T) {
	m := newMachine(t)
	c := m.start("control")
	pods := Watch(c, resource.Pods, resource.Filter{})
	write(t, m.dir, "pod.yaml", podYAML+"  hostname: [\n")
	expect.Eventually(m, "the fault is reported", func() bool {
		problems := c.Problems()
		return len(problems) == 1 && strings.Contains(problems[0].Error(), "pod.yaml:8")
	})
	m.awaitPod(pods, "the pod is still listed", anyPod)
	m.awaitPod(Watch(m.start("control"), resource.Pods, resource.Filter{}), "a new process lists it too", anyPod)

	write(t, m.dir, "pod.yaml", podYAML+"  hostname: h\n")
	m.awaitPod(pods, "the mended file is read", func(p *corev1.Pod) bool { return p.Spec.Hostname == "h" })
	expect.Eventually(m, "the fault is cleared", func() bool { return len(c.Problems()) == 0 })
}

func TestFileThatBecomesEmptyKeepsItsObjects(t *testing.T) {
	m := newMachine(t)
	c := m.start("control")
	pods := Watch(c, resource.Pods, resource.Filter{})
	write(t, m.dir, "new.yaml", "")
	write(t, m.dir, "pod.yaml", "")
	expect.Eventually(m, "only the file that had objects is reported", func() bool {
		problems := c.Problems()
		return len(problems) == 1 && strings.Contains(problems[0].Error(), "pod.yaml: the file has become empty")
	})
	m.awaitPod(pods, "the pod is still listed", anyPod)
	write(t, m.dir, "pod.yaml", "# no pods\n")
	expect.Eventually(m, "the pod is gone", func() bool { return len(pods.List()) == 0 })
}

func TestHalfWrittenFileIsNotReadEvenIfItParses(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux's file leases")
	}
	m := newMachine(t)
	c := m.start("control")
	pods := Watch(c, resource.Pods, resource.Filter{})
	f, err := os.Create(filepath.Join(m.dir, "pod.yaml"))
	expect.NoError(m, err)
	first, rest, _ := strings.Cut(podYAML, "spec:")
	_, err = f.WriteString(first)
	expect.NoError(m, err)
	expect.Eventually(m, "the open file is noticed", func() bool { return len(c.Problems()) == 1 })
	if pod := m.awaitPod(pods, "the pod is listed", anyPod); pod.Spec.NodeName != "n1" {
		t.Error("half of the file was applied")
	}
	_, err = f.WriteString("spec:" + rest + "  hostname: h\n")
	expect.NoError(m, err)
	expect.NoError(m, f.Close())
	m.awaitPod(pods, "the whole file is read", func(p *corev1.Pod) bool { return p.Spec.Hostname == "h" })
}

func TestCreatedObjectsFollowTheAPIServersRules(t *testing.T) {
	m := newMachine(t)
	a, b, ctx := m.start("a"), m.start("b"), t.Context()
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "s"}, Data: map[string][]byte{"k": {1}}}
	first, err := Create(ctx, a, resource.Secrets, secret)
	expect.NoError(m, err)
	if _, err := Create(ctx, b, resource.Secrets, secret); !apierrors.IsAlreadyExists(err) {
		t.Errorf("a second create gave %v", err)
	}
	first.Data["k"] = []byte{2}
	_, err = Update(ctx, b, resource.Secrets, first)
	expect.NoError(m, err)
	if _, err := Update(ctx, a, resource.Secrets, first); !apierrors.IsConflict(err) {
		t.Errorf("an update from a stale copy gave %v", err)
	}
	if list, err := List(ctx, a, resource.Secrets, resource.Filter{}); err != nil || len(list) != 1 || list[0].Data["k"][0] != 2 {
		t.Errorf("listed %v, %v", list, err)
	}
	expect.NoError(m, Delete(ctx, a, resource.Secrets, "shop", "s"))
	if _, err := Get(ctx, b, resource.Secrets, "shop", "s"); !apierrors.IsNotFound(err) {
		t.Errorf("a get after the delete gave %v", err)
	}
	if err := Delete(ctx, a, resource.Pods, "shop", "web"); !apierrors.IsForbidden(err) {
		t.Errorf("deleting a manifest's object gave %v", err)
	}
}

func TestTaintLeavesOtherTaintsAlone(t *testing.T) {
	m := newMachine(t)
	write(t, m.dir, "node.yaml", "apiVersion: v1\nkind: Node\nmetadata: {name: n1}\nspec: {taints: [{key: theirs, effect: NoSchedule}]}\n")
	c := m.start("agent")
	for _, step := range []struct {
		present bool
		want    int
	}{{true, 2}, {true, 2}, {false, 1}} {
		expect.NoError(m, c.SetNodeTaint(t.Context(), "n1", corev1.Taint{Key: "ours", Effect: corev1.TaintEffectNoSchedule}, step.present))
		node, err := Get(t.Context(), c, resource.Nodes, "", "n1")
		expect.NoError(m, err)
		if len(node.Spec.Taints) != step.want || node.Spec.Taints[0].Key != "theirs" {
			t.Fatalf("with present=%v the taints are %v", step.present, node.Spec.Taints)
		}
	}
}

func TestRepeatedEventsAreCounted(t *testing.T) {
	m := newMachine(t)
	c := m.start("agent")
	events := Watch(m.start("reader"), resource.Events, resource.Filter{})
	pod := m.awaitPod(Watch(c, resource.Pods, resource.Filter{}), "the pod is listed", anyPod)
	for range 3 {
		c.Event(pod, corev1.EventTypeWarning, "Repaired", "rules were missing")
	}
	expect.Eventually(m, "one event counts all three", func() bool {
		list := events.List()
		return len(list) == 1 && list[0].Count == 3 && list[0].InvolvedObject.UID == pod.UID
	})
}
