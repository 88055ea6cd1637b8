//go:build e2e

package control

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/testkit/corpus"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/mirror"
)

func awaitResources(t *testing.T, m *mirror.Mirror, what string, met func(translate.Resources) bool) {
	t.Helper()
	slowly.Soon(t, what, func() error {
		resources, err := m.Resources()
		if err == nil && !met(resources) {
			err = fmt.Errorf("not so in %d addresses and %d policies", len(resources.Addresses), len(resources.Policies))
		}
		return err
	})
}

func (c *cluster) awaitOutput(t *testing.T, want string, kubectl ...string) {
	t.Helper()
	slowly.Soon(t, fmt.Sprintf("kubectl %v prints %q", kubectl, want), func() error {
		got, err := c.Kubectl(t.Context(), kubectl...)
		if err == nil && !strings.Contains(got, want) {
			err = fmt.Errorf("it prints %q", got)
		}
		return err
	})
}

// awaitLeader waits until the Lease and the replicas' own metrics name the same single leader.
func (c *cluster) awaitLeader(t *testing.T, replicas ...*replica) (leader *replica, others []*replica) {
	t.Helper()
	slowly.Soon(t, "one replica leads", func() error {
		leader, others = nil, nil
		for _, r := range replicas {
			metrics, err := c.page(r, "/metrics")
			if err != nil {
				return err
			}
			if leader == nil && strings.Contains(metrics, "\nambientd_control_leader 1\n") {
				leader = r
			} else if others = append(others, r); strings.Contains(metrics, "\nambientd_control_leader 1\n") {
				t.Fatalf("%s and %s both lead", leader.name, r.name)
			}
		}
		lease, err := c.Client.CoordinationV1().Leases(system).Get(t.Context(), "ambientd-control", metav1.GetOptions{})
		if err == nil && (leader == nil || lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity != leader.name) {
			err = errors.New("no replica both leads and holds the Lease")
		}
		return err
	})
	return leader, others
}

func TestReplicasServeThroughFaults(t *testing.T) {
	c := newCluster(t)
	api := newObjects(t, c)
	replicas := []*replica{c.startControl(t, 0), c.startControl(t, 1), c.startControl(t, 2)}
	mirrors := map[*replica]*mirror.Mirror{}
	for _, r := range replicas {
		mirrors[r] = c.follow(t, r)
	}
	root := c.root(t, system)
	// Each step runs on the replicas that are left, whose streams must never have ended.
	allServe := func(t *testing.T, what string, met func(translate.Resources) bool) {
		t.Helper()
		for _, r := range replicas {
			awaitResources(t, mirrors[r], r.name+" serves "+what, met)
		}
	}
	allServeNewPod := func(t *testing.T, name string) {
		t.Helper()
		api.create(t, corpus.Case{Objects: []corpus.Fields{{"Pod": "a/" + name, "ip": "10.1.0.1"}}})
		allServe(t, "the pod", func(r translate.Resources) bool { return r.Addresses["Kubernetes//Pod/a/"+name] != nil })
	}
	newNamespaceGetsTheRoot := func(t *testing.T, name string) {
		t.Helper()
		expect.NoError(t, c.EnsureNamespace(t.Context(), name))
		if c.root(t, name) != root {
			t.Errorf("namespace %s has another root", name)
		}
	}

	t.Run("without Istio's kinds", func(t *testing.T) {
		allServeNewPod(t, "first")
		newNamespaceGetsTheRoot(t, "first")
		_, err := c.Kubectl(t.Context(), "-n", "first", "patch", "configmap", "istio-ca-root-cert", "-p", `{"data":{"root-cert.pem":"spoilt"}}`)
		expect.NoError(t, err)
		c.awaitOutput(t, strings.TrimSpace(root), "-n", "first", "get", "configmap", "istio-ca-root-cert", "-o", `jsonpath={.data.root-cert\.pem}`)
	})

	t.Run("kinds that appear later are read, given addresses and reported on", func(t *testing.T) {
		expect.NoError(t, c.Define(t.Context(), "networking.istio.io", "ServiceEntry", "serviceentries", "Namespaced"))
		expect.NoError(t, c.Define(t.Context(), "security.istio.io", "AuthorizationPolicy", "authorizationpolicies", "Namespaced"))
		api.create(t, corpus.Case{Objects: []corpus.Fields{
			{"ServiceEntry": "a/e", "spec": corpus.Fields{"hosts": []any{"e.example.com"}, "resolution": "DNS"}},
			{"AuthorizationPolicy": "a/good", "spec": corpus.Fields{}},
			{"AuthorizationPolicy": "b/bad", "spec": corpus.Fields{"action": "deny"}},
		}})
		allServe(t, "the entry's addresses and both policies", func(r translate.Resources) bool {
			return len(r.Addresses["a/e.example.com"].GetService().GetAddresses()) == 2 &&
				r.Policies["a/good"] != nil && r.Policies["b/bad"].GetAction() == security.Action_DENY
		})
		const condition = "jsonpath={.status.conditions[0].status} {.status.conditions[0].reason} {.status.conditions[0].message}"
		c.awaitOutput(t, "True Accepted", "-n", "a", "get", "authorizationpolicy", "good", "-o", condition)
		c.awaitOutput(t, "False Invalid cannot read action", "-n", "b", "get", "authorizationpolicy", "bad", "-o", condition)
		c.awaitOutput(t, "authorizationpolicy/bad", "-n", "b", "get", "events")
		_, err := c.Kubectl(t.Context(), "-n", "b", "patch", "authorizationpolicy", "bad", "--type=merge", "-p", `{"spec":{"action":"DENY"}}`)
		expect.NoError(t, err)
		c.awaitOutput(t, "True Accepted", "-n", "b", "get", "authorizationpolicy", "bad", "-o", condition)
	})

	t.Run("the API server goes away", func(t *testing.T) {
		allServeNewPod(t, "before")
		expect.NoError(t, c.StopDaemon(t.Context(), lab.Fabric, "kube-apiserver"))
		for _, r := range replicas {
			slowly.Soon(t, r.name+" stops leading", func() error {
				if metrics, err := c.page(r, "/metrics"); err != nil || !strings.Contains(metrics, "\nambientd_control_leader 0\n") {
					return fmt.Errorf("it still leads (%w)", err)
				}
				return nil
			})
			if _, err := c.page(r, "/readyz"); err != nil {
				t.Errorf("%s is not ready: %v", r.name, err)
			}
		}
		allServe(t, "what it had", func(r translate.Resources) bool { return r.Addresses["Kubernetes//Pod/a/before"] != nil })
		expect.NoError(t, c.StartDaemon(t.Context(), lab.Fabric, "kube-apiserver"))
		expect.NoError(t, c.AwaitAPIServer(t.Context()))
		allServeNewPod(t, "after")
	})

	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run("the leader is "+signal.String(), func(t *testing.T) {
			var leader *replica
			leader, replicas = c.awaitLeader(t, replicas...)
			expect.NoError(t, syscall.Kill(leader.PID(), signal))
			allServeNewPod(t, signal.String())
			c.awaitLeader(t, replicas...)
			newNamespaceGetsTheRoot(t, signal.String())
		})
	}
}
