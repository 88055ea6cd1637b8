//go:build e2e

package e2e

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/ambientd/ambientd/e2e/lab"
)

// checkReplaced fails if a container that ran before still does.
func (c *cluster) checkReplaced(selector, before string) {
	c.t.Helper()
	for line := range strings.Lines(c.instances(system, selector)) {
		if strings.Contains(before, line) {
			c.fatalf("not replaced: %s", line)
		}
	}
}

// Each old agent's token dies with its pod, and its plugin is still on the node
// when the next agent starts.
func TestAgentUpgradeDisturbsNoTrafficOrProbe(t *testing.T) {
	a := useMesh(t).newMeshApp()
	a.requireMTLS()
	agents, checkProxies := a.instances(system, agentPods), a.keepRunning(system, proxyPods)
	a.underTraffic(func() {
		a.upgrade("agent.podAnnotations.e2e=v" + rand.Text())
		a.newCaller("near", a.node1)
		a.newCaller("far", a.node2)
		a.awaitRollout()
	})
	a.checkReplaced(agentPods, agents)
	checkProxies()
	a.checkNoProbeFailed()
}

func TestHelmUpgradeAndRollbackKeepEveryConnection(t *testing.T) {
	a := useMesh(t).newMeshApp()
	a.underTraffic(func() {
		before := a.instances(system, ourPods)
		a.upgrade("image.tag=" + shared.tag + "-next")
		a.awaitRollout()
		a.checkReplaced(ourPods, before)

		before = a.instances(system, ourPods)
		_, err := a.Helm(a.ctx, "rollback", release, "-n", system)
		a.must(err)
		a.awaitRollout()
		a.checkReplaced(ourPods, before)
	})
	a.checkPermissions()
}

// A kubelet rotates a token only after many minutes, so the test projects the
// agents' tokens itself, in the same way, and revokes the old one.
func TestPodsStartWhileTheAgentsTokenRotates(t *testing.T) {
	c := useLab(t)
	c.installFull()
	const dir = "/var/run/ambientd/credentials"
	project := func(token string) {
		for _, node := range []string{c.node1, c.node2} {
			c.inNode(node, fmt.Sprintf(`mkdir -p %s; cd %[1]s; new=$(mktemp -d ..XXXXXX); printf %%s %s >$new/token; cp /lab/ca.crt .
				ln -s $new ..next; mv -T ..next ..data; ln -sf ..data/token token
				echo '{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
					"clusters": [{"name": "c", "cluster": {"server": "https://%s:6443", "certificate-authority": "%[1]s/ca.crt"}}],
					"users": [{"name": "c", "user": {"tokenFile": "%[1]s/token"}}]}' >kubeconfig`, dir, token, lab.FabricIP))
		}
	}
	first, revokeFirst := c.agentToken()
	project(first)
	c.install("agent.args={--kubeconfig=" + dir + "/kubeconfig}")
	c.awaitRollout()
	a := c.newMeshApp()
	checkNoRestart := c.keepRunning(system, ourPods)

	second, _ := c.agentToken()
	project(second)
	revokeFirst()
	config := rest.AnonymousClientConfig(c.Config)
	config.BearerToken = first
	old, err := kubernetes.NewForConfig(config)
	c.must(err)
	started := 0
	c.await("the old token to be refused", func() error {
		// The pod after the refusal is the one that needs the new token, for its annotation.
		_, err := old.CoreV1().Namespaces().Get(c.ctx, system, metav1.GetOptions{})
		started++
		a.newCaller(fmt.Sprint("caller-", started), c.node2)
		if !apierrors.IsUnauthorized(err) {
			return fmt.Errorf("a request with it gave %v", err) //nolint:errorlint // err may be nil
		}
		return nil
	})
	a.awaitEnrolled(true)
	a.checkNoSandboxFailed()
	checkNoRestart()
}

// agentToken returns a token for the agent's account that is valid until revoked.
func (c *cluster) agentToken() (token string, revoke func()) {
	c.t.Helper()
	secrets := c.Client.CoreV1().Secrets(system)
	secret, err := secrets.Create(c.ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{GenerateName: "e2e-token-"}}, metav1.CreateOptions{})
	c.must(err)
	request, err := c.Client.CoreV1().ServiceAccounts(system).CreateToken(c.ctx, "ambientd-agent", &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Secret", Name: secret.Name}},
	}, metav1.CreateOptions{})
	c.must(err)
	return request.Status.Token, func() { c.must(secrets.Delete(c.ctx, secret.Name, metav1.DeleteOptions{})) }
}
