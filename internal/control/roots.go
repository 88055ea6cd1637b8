package control

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// rootPublisher keeps the trusted roots in a ConfigMap in every namespace, where
// pods mount them to verify control.
type rootPublisher struct {
	port       *TLSPort
	feed       *feed
	configMaps *kube.Informer[*corev1.ConfigMap]
	metrics    *metrics
}

// newRootPublisher has port.rootsChanged raised for every other cause of a pass too.
func newRootPublisher(port *TLSPort, f *feed, m *metrics) *rootPublisher {
	p := &rootPublisher{port: port, feed: f, metrics: m}
	p.configMaps = kube.Watch(port.cluster, resource.ConfigMaps, resource.Filter{Name: kubeca.RootsConfigMap})
	p.configMaps.OnChange(func(_, _ *corev1.ConfigMap) { port.rootsChanged.Raise() })
	f.informers[resource.Namespaces.Type].OnChange(func(_, _ resource.Instance) { port.rootsChanged.Raise() })
	return p
}

func (p *rootPublisher) pass(ctx context.Context) bool {
	roots, mesh := p.port.Roots(), p.port.options.Mesh
	if len(roots) == 0 {
		return true
	}
	// Its own namespace goes first, since the proxies usually wait for that one.
	names := []string{mesh.SystemNamespace}
	for _, namespace := range cached(p.feed, resource.Namespaces) {
		if namespace.Name != names[0] && namespace.DeletionTimestamp == nil && mesh.Discovers(namespace) {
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
		failed++
		if failed == 1 {
			p.port.options.Log.Warn("cannot publish the root; retrying", "configmap", namespace+"/"+kubeca.RootsConfigMap, "error", err)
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
		_, err := kube.Create(ctx, p.port.cluster, resource.ConfigMaps, &corev1.ConfigMap{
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
	_, err := kube.Update(ctx, p.port.cluster, resource.ConfigMaps, updated)
	return err
}
