package live

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Objects returns every object of some kinds.
func (m *Mesh) Objects(ctx context.Context, kinds ...*resource.Type) ([]metav1.Object, error) {
	var all []metav1.Object
	for _, kind := range kinds {
		objects, err := kube.List(ctx, m.Cluster, kind.Untyped(), resource.Filter{})
		if err != nil {
			return nil, fmt.Errorf("listing every %s: %w", kind, err)
		}
		for _, o := range objects {
			all = append(all, o)
		}
	}
	return all, nil
}

// Names returns a function that lists a kind's objects as NAME or NAMESPACE/NAME. On a failure it lists none.
func Names[T resource.Object](kind resource.Kind[T]) func(context.Context, *kube.Client) []string {
	return func(ctx context.Context, c *kube.Client) (names []string) {
		objects, _ := kube.List(ctx, c, kind, resource.Filter{})
		for _, o := range objects {
			names = append(names, path.Join(o.GetNamespace(), o.GetName()))
		}
		return names
	}
}

// Settings returns the settings with which control translates. With an error
// come the defaults.
func (m *Mesh) Settings(ctx context.Context, parts Parts) (translate.Options, error) {
	failure := errors.New("no control runs in this cluster")
	var defaults translate.Options
	for _, control := range parts.Controls {
		defaults.SystemNamespace = control.Namespace
		options, err := m.settingsOf(ctx, control)
		if err == nil {
			return options.WithDefaults(), nil
		}
		failure = err
	}
	return defaults.WithDefaults(), failure
}

func (m *Mesh) settingsOf(ctx context.Context, control Instance) (translate.Options, error) {
	if !control.Istio {
		options, err := getJSON[translate.Options](ctx, m, control, "/debug/settings")
		if err == nil && options.MeshConfig != "" {
			err = options.ReadMeshConfig([]byte(options.MeshConfig))
		}
		return options, err
	}
	options := translate.Options{SystemNamespace: control.Namespace, Revision: control.Pod.Labels["istio.io/rev"], ClusterID: control.variable("CLUSTER_ID")}
	options.AppPortTunnels = translate.Never
	name := "istio"
	if options.Revision != "" && options.Revision != translate.DefaultRevision {
		name += "-" + options.Revision
	}
	config, err := kube.Get(ctx, m.Cluster, resource.ConfigMaps, control.Namespace, name)
	if apierrors.IsNotFound(err) {
		return options, nil
	} else if err != nil {
		return options, fmt.Errorf("reading istiod's mesh configuration: %w", err)
	}
	err = options.ReadMeshConfig([]byte(config.Data["mesh"]))
	return options, err
}

// Foreign lists another product's objects, given their path under /apis. There
// are none if the cluster lacks the kind, or in the sandbox.
func Foreign[T any](ctx context.Context, m *Mesh, path string) ([]T, error) {
	cluster, ok := m.Access.(clusterAccess)
	if !ok {
		return nil, nil
	}
	var list struct{ Items []T }
	page, err := cluster.api.Get().AbsPath("apis", path).Timeout(apiTimeout).Do(ctx).Raw()
	if err == nil {
		err = json.Unmarshal(page, &list)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("listing %s: %w", path, err)
	}
	return list.Items, nil
}
