// Package kubeca holds the parts of the CA that talk to the Kubernetes API.
package kubeca

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// TokenReviewer checks service account tokens with the API server.
type TokenReviewer struct {
	Cluster   *kube.Client
	Audiences []string
}

// Verify returns the token's account and, if it is bound to a pod, that pod and its node.
// The API server refuses a bound token whose pod is gone or has been replaced.
func (t TokenReviewer) Verify(ctx context.Context, token string) (authn.Caller, error) {
	review, err := kube.Create(ctx, t.Cluster, resource.TokenReviews, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: t.Audiences},
	})
	if apierrors.IsBadRequest(err) {
		return authn.Caller{}, errors.New("it is not a service account token")
	} else if err != nil {
		return authn.Caller{}, fmt.Errorf("%w: TokenReview: %w", authn.ErrUnavailable, err)
	}
	result := review.Status
	if !result.Authenticated {
		return authn.Caller{}, fmt.Errorf("the API server refused it: %s", result.Error)
	}
	// An authenticator that knows nothing of audiences accepts any token that is good for the API server.
	if !slices.ContainsFunc(result.Audiences, func(a string) bool { return slices.Contains(t.Audiences, a) }) {
		return authn.Caller{}, fmt.Errorf("its audience must be one of %q", t.Audiences)
	}
	account, isAccount := strings.CutPrefix(result.User.Username, "system:serviceaccount:")
	namespace, name, ok := strings.Cut(account, ":")
	if !isAccount || !ok {
		return authn.Caller{}, fmt.Errorf("user %q is not a service account", result.User.Username)
	}
	extra := func(key string) string {
		return strings.Join(result.User.Extra["authentication.kubernetes.io/"+key], ",")
	}
	caller := authn.Caller{Namespace: namespace, ServiceAccount: name, Pod: extra("pod-name")}
	if caller.Pod == "" {
		return caller, nil
	}
	caller.Node = extra("node-name")
	if caller.Node != "" {
		return caller, nil
	}
	// Tokens name the node only from Kubernetes 1.30.
	pod, err := kube.Get(ctx, t.Cluster, resource.Pods, namespace, caller.Pod)
	if err != nil && !apierrors.IsNotFound(err) {
		return authn.Caller{}, fmt.Errorf("%w: find its pod: %w", authn.ErrUnavailable, err)
	}
	if err != nil || string(pod.UID) != extra("pod-uid") {
		return authn.Caller{}, fmt.Errorf("its pod %s/%s is gone", namespace, caller.Pod)
	}
	caller.Node = pod.Spec.NodeName
	return caller, nil
}
