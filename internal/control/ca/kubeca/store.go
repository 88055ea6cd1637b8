package kubeca

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// The Secrets that istiod uses too.
const (
	// SelfMadeSecret holds the root that control makes.
	SelfMadeSecret = "istio-ca-secret"
	// PluggedInSecret holds a CA from the user's PKI, and wins if it is mounted.
	PluggedInSecret = "cacerts"
)

// RootsConfigMap is where pods find the trusted roots, under the key ca.RootsFile.
const RootsConfigMap = "istio-ca-root-cert"

const (
	reportLabel  = "ambientd.io/ca-report"
	reportPrefix = "ambientd-ca-report-"
	reportKey    = "report.json.gz"
)

// Store is a ca.Store in one namespace: a Secret for the CA, and a ConfigMap for each replica's report.
type Store struct {
	Cluster           *kube.Client
	Namespace, Secret string
}

// Watch returns a function that reads the Secret from a cache, or nil files if there is none.
func (s Store) Watch() func() (ca.Files, error) {
	informer := kube.Watch(s.Cluster, resource.Secrets, resource.Filter{Namespace: s.Namespace, Name: s.Secret})
	return func() (ca.Files, error) {
		if secret, ok := informer.Get(s.Namespace, s.Secret); ok {
			return secret.Data, nil
		}
		return nil, nil
	}
}

// Update implements ca.Store.
func (s Store) Update(ctx context.Context, change func(ca.Files) (ca.Files, error)) error {
	for attempt := 1; ; attempt++ {
		secret, err := kube.Get(ctx, s.Cluster, resource.Secrets, s.Namespace, s.Secret)
		write := kube.Update[*corev1.Secret]
		if apierrors.IsNotFound(err) {
			secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Secret}, Type: "istio.io/ca-root"}
			write = kube.Create[*corev1.Secret]
		} else if err != nil {
			return fmt.Errorf("read Secret %s/%s: %w", s.Namespace, s.Secret, err)
		}
		if secret.Data, err = change(secret.Data); err != nil || secret.Data == nil {
			return err
		}
		_, err = write(ctx, s.Cluster, resource.Secrets, secret)
		if err == nil {
			return nil
		}
		if attempt == 5 || !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("write Secret %s/%s: %w", s.Namespace, s.Secret, err)
		}
	}
}

// PutReport implements ca.Store.
func (s Store) PutReport(ctx context.Context, replica string, data []byte) error {
	if data == nil {
		if err := kube.Delete(ctx, s.Cluster, resource.ConfigMaps, s.Namespace, reportPrefix+replica); !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	}
	report := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: reportPrefix + replica, Labels: map[string]string{reportLabel: "true"}},
		BinaryData: map[string][]byte{reportKey: data},
	}
	_, err := kube.Update(ctx, s.Cluster, resource.ConfigMaps, report)
	if apierrors.IsNotFound(err) {
		_, err = kube.Create(ctx, s.Cluster, resource.ConfigMaps, report)
	}
	return err
}

// Reports implements ca.Store.
func (s Store) Reports(ctx context.Context) (map[string][]byte, error) {
	list, err := kube.List(ctx, s.Cluster, resource.ConfigMaps, resource.Filter{Namespace: s.Namespace, Labels: reportLabel})
	reports := map[string][]byte{}
	for _, c := range list {
		reports[strings.TrimPrefix(c.Name, reportPrefix)] = c.BinaryData[reportKey]
	}
	return reports, err
}
