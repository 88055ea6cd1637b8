package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/tools/image"
)

const release, system = "ambientd", "istio-system"

func installMesh(ctx context.Context, c *lab.Cluster, backend string) error {
	// The tag is new, so that a reused cluster runs the newest build.
	tag := fmt.Sprint("conformance-", time.Now().Unix())
	if err := c.LoadImage(ctx, image.Ambientd("bin", "", tag), "localhost/ambientd:"+tag); err != nil {
		return err
	}
	_, err := c.Helm(ctx, "install", release, "charts/ambientd", "-n", system, "--create-namespace", "--wait",
		"--set", "agent.enrollByDefault=true,agent.backend="+backend+",image.tag="+tag)
	if err != nil {
		return err
	}
	// Helm takes a DaemonSet for ready while one of its pods is not.
	_, err = c.Kubectl(ctx, "rollout", "status", "daemonset", "-n", system, "--timeout=5m")
	return err
}

func uninstallMesh(ctx context.Context, c *lab.Cluster) error {
	if _, err := c.Helm(ctx, "uninstall", release, "-n", system, "--ignore-not-found"); err != nil {
		return err
	}
	return lab.Await(ctx, "the mesh's pods to end", func(ctx context.Context) error {
		pods, err := c.Client.CoreV1().Pods(system).List(ctx, metav1.ListOptions{LabelSelector: "app.kubernetes.io/name=ambientd"})
		if err == nil && len(pods.Items) > 0 {
			return fmt.Errorf("%s is still there", pods.Items[0].Name)
		}
		return err
	})
}

// testPods names the pods that the tests started on the pod network.
type testPods struct{ running, enrolled sets.Set[string] }

// watchPods returns the pods that were created while f ran.
func watchPods(ctx context.Context, c *lab.Cluster, f func() error) (testPods, error) {
	pods, earlier := testPods{sets.New[string](), sets.New[string]()}, sets.New[string]()
	observe := func(object any, existed bool) {
		pod := object.(*corev1.Pod)
		name := pod.Namespace + "/" + pod.Name
		if existed {
			earlier.Insert(name)
		}
		if earlier.Has(name) || pod.Spec.HostNetwork || !strings.HasPrefix(pod.Spec.Containers[0].Image, repository) {
			return
		}
		if pod.Status.Phase == corev1.PodRunning {
			pods.running.Insert(name)
		}
		if pod.Annotations["ambient.istio.io/redirection"] == "enabled" {
			pods.enrolled.Insert(name)
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(c.Client.CoreV1().RESTClient(), "pods", "", fields.Everything()),
		ObjectType:    &corev1.Pod{},
		Handler: cache.ResourceEventHandlerDetailedFuncs{
			AddFunc:    observe,
			UpdateFunc: func(_, object any) { observe(object, false) },
		},
	})
	ctx, stop := context.WithCancel(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		informer.RunWithContext(ctx)
	}()
	err := errors.New("interrupted before the pods were listed")
	if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		err = f()
	}
	stop()
	<-stopped
	return pods, err
}

func (p testPods) checkNoneEnrolled() error {
	if len(p.enrolled) > 0 {
		return fmt.Errorf("the cluster has another mesh, which enrolled %v", sets.List(p.enrolled))
	}
	return nil
}

func (p testPods) checkAllEnrolled() error {
	if missed := p.running.Difference(p.enrolled); len(missed) > 0 {
		return fmt.Errorf("these pods ran outside the mesh, so their cases prove nothing: %v", sets.List(missed))
	}
	return nil
}
