package control

import (
	"context"
	"log/slog"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// rootPublisher keeps the trusted roots in a ConfigMap in every namespace, where
// pods mount them to verify control.
type rootPublisher struct {
	cluster    *kube.Client
	namespaces *kube.Informer[*corev1.Namespace]
	configMaps *kube.Informer[*corev1.ConfigMap]
	mesh       translate.Options
	roots      func() (pem []byte, changed <-chan struct{})
	wake       pace.Signal
	metrics    *metrics
	log        *slog.Logger
}

func newRootPublisher(c *kube.Client, namespaces *kube.Informer[*corev1.Namespace], mesh translate.Options,
	roots func() ([]byte, <-chan struct{}), m *metrics, log *slog.Logger,
) *rootPublisher {
	p := &rootPublisher{cluster: c, namespaces: namespaces, mesh: mesh, roots: roots, wake: pace.NewSignal(), metrics: m, log: log}
	p.configMaps = kube.Watch(c, resource.ConfigMaps, resource.Filter{Name: kubeca.RootsConfigMap})
	p.configMaps.OnChange(func(_, _ *corev1.ConfigMap) { p.wake.Raise() })
	namespaces.OnChange(func(_, _ *corev1.Namespace) { p.wake.Raise() })
	return p
}

func (p *rootPublisher) run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { reconcile(ctx, p.wake, p.pass) })
	for {
		_, changed := p.roots()
		p.wake.Raise()
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
	}
}

func (p *rootPublisher) pass(ctx context.Context) bool {
	roots, _ := p.roots()
	if len(roots) == 0 {
		return true
	}
	// Its own namespace goes first, since the proxies usually wait for that one.
	names := []string{p.mesh.SystemNamespace}
	for _, namespace := range p.namespaces.List() {
		if namespace.Name != names[0] && namespace.DeletionTimestamp == nil && p.mesh.Discovers(namespace) {
			names = append(names, namespace.Name)
		}
	}
	var failed int
	for _, namespace := range names {
		err := p.publish(ctx, namespace, string(roots))
		if ctx.Err() != nil {
			return true
		}
		if err == nil || overtaken(err) || apierrors.IsNotFound(err) || apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
			continue
		}
		p.metrics.writeErrors.WithLabelValues("root").Inc()
		if failed++; failed == 1 {
			p.log.Warn("cannot publish the root; retrying", "configmap", namespace+"/"+kubeca.RootsConfigMap, "error", err)
		}
	}
	return failed == 0
}

func (p *rootPublisher) publish(ctx context.Context, namespace, roots string) error {
	current, exists := p.configMaps.Get(namespace, kubeca.RootsConfigMap)
	if exists && current.Data[ca.RootsFile] == roots {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	if !exists {
		_, err := kube.Create(ctx, p.cluster, resource.ConfigMaps, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: kubeca.RootsConfigMap, Labels: map[string]string{"istio.io/config": "true"}},
			Data:       map[string]string{ca.RootsFile: roots},
		})
		return err
	}
	updated := current.DeepCopy()
	if updated.Data == nil {
		updated.Data = map[string]string{}
	}
	updated.Data[ca.RootsFile] = roots
	_, err := kube.Update(ctx, p.cluster, resource.ConfigMaps, updated)
	return err
}
