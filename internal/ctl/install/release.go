package install

import (
	"context"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

const (
	ourLabel     = "app.kubernetes.io/name=ambientd"
	releaseLabel = "app.kubernetes.io/instance"

	// PodSecurityLabel sets a namespace's level of Pod Security.
	PodSecurityLabel = "pod-security.kubernetes.io/enforce"
)

func (r *Request) daemonSets(ctx context.Context, mesh *live.Mesh) ([]*appsv1.DaemonSet, error) {
	return kube.List(ctx, mesh.Cluster, resource.DaemonSets, resource.Filter{Namespace: r.Namespace, Labels: ourLabel + "," + releaseLabel + "=" + r.Release})
}

// Unenrolls reports whether the release has agents that take their pods out of the mesh at an uninstall.
func (r *Request) Unenrolls(ctx context.Context, mesh *live.Mesh) (bool, error) {
	sets, err := r.daemonSets(ctx, mesh)
	return slices.ContainsFunc(sets, func(set *appsv1.DaemonSet) bool {
		return slices.Contains(set.Spec.Template.Spec.Containers[0].Env, corev1.EnvVar{Name: "AMBIENT_ON_UNINSTALL", Value: "unenroll"})
	}), err
}

// AdmitPods gives the release's namespace the level privileged, and creates it if need be.
// A level that the namespace already has is somebody's decision, and stays.
func (r *Request) AdmitPods(ctx context.Context, mesh *live.Mesh) (changed bool, err error) {
	namespace, err := kube.Get(ctx, mesh.Cluster, resource.Namespaces, "", r.Namespace)
	if apierrors.IsNotFound(err) {
		namespace, err = kube.Create(ctx, mesh.Cluster, resource.Namespaces, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: r.Namespace}})
	}
	if err != nil || namespace.Labels[PodSecurityLabel] != "" {
		return false, err
	}
	err = kube.PatchMetadata(ctx, mesh.Cluster, resource.Namespaces, namespace, kube.Metadata{Labels: map[string]*string{PodSecurityLabel: new("privileged")}})
	return err == nil, err
}
