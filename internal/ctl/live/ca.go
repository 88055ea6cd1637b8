package live

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// mountDelay is about the longest that kubelet takes to update a mounted Secret.
const mountDelay = 2 * time.Minute

// FindCA points a rotation at the CA that control uses: the Secret pluggedIn if that exists, and else its own.
func (m *Mesh) FindCA(ctx context.Context, namespace, pluggedIn string, rotation *ca.Rotation) error {
	if m.StateDir != "" {
		rotation.Store = ca.StateDir(m.StateDir)
		return nil
	}
	store := kubeca.Store{Cluster: m.Cluster, Namespace: namespace, Secret: kubeca.SelfMadeSecret}
	if _, err := kube.Get(ctx, m.Cluster, resource.Secrets, namespace, pluggedIn); err == nil {
		store.Secret, rotation.Settle = pluggedIn, mountDelay
	} else if !apierrors.IsNotFound(err) {
		return fmt.Errorf("look for Secret %s/%s: %w", namespace, pluggedIn, err)
	}
	rotation.Store = store
	rotation.Replicas = func(ctx context.Context) (names []string, err error) {
		pods, err := kube.List(ctx, m.Cluster, resource.Pods, resource.Filter{Namespace: namespace, Labels: ControlSelector})
		for _, pod := range pods {
			if IsReady(pod) {
				names = append(names, pod.Name)
			}
		}
		return names, err
	}
	return nil
}
