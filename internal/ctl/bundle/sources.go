package bundle

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// ReadGroup fills in what the bundle's WorkloadGroup says.
func (b *Bundle) ReadGroup(ctx context.Context, client *kube.Client) error {
	group, err := kube.Get(ctx, client, resource.WorkloadGroups, b.Namespace, b.Group)
	if err == nil {
		err = group.SpecError
	}
	if err != nil {
		return fmt.Errorf("read WorkloadGroup %s/%s: %w", b.Namespace, b.Group, err)
	}
	b.ServiceAccount = cmp.Or(group.Spec.GetTemplate().GetServiceAccount(), "default")
	b.Network = group.Spec.GetTemplate().GetNetwork()
	return nil
}

// FromStateDir fills in the root, and a token unless ttl is 0, from the state of a control that reads manifests.
func (b *Bundle) FromStateDir(dir string, ttl time.Duration) (err error) {
	b.Roots, err = os.ReadFile(filepath.Join(dir, ca.RootsFile))
	if err != nil || ttl == 0 {
		return err
	}
	b.Token, err = authn.MintToken(dir, authn.Caller{Namespace: b.Namespace, ServiceAccount: b.ServiceAccount}, ttl)
	return err
}

// FromCluster fills in the root, and a token for audience unless ttl is 0.
func (b *Bundle) FromCluster(ctx context.Context, client *kube.Client, controlNamespace, audience string, ttl time.Duration) error {
	roots, err := kube.Get(ctx, client, resource.ConfigMaps, controlNamespace, kubeca.RootsConfigMap)
	if err != nil {
		return fmt.Errorf("read the mesh's root (is control running in namespace %s?): %w", controlNamespace, err)
	}
	b.Roots = []byte(roots.Data[ca.RootsFile])
	if ttl == 0 {
		return nil
	}
	core, err := corev1client.NewForConfig(client.REST())
	if err != nil {
		return err
	}
	token, err := core.ServiceAccounts(b.Namespace).CreateToken(ctx, b.ServiceAccount, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{Audiences: []string{audience}, ExpirationSeconds: new(int64(ttl / time.Second))},
	}, metav1.CreateOptions{})
	if err != nil {
		return fmt.Errorf("get a token for service account %s/%s: %w", b.Namespace, b.ServiceAccount, err)
	}
	b.Token = token.Status.Token
	return nil
}
