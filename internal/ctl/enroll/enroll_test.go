package enroll

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const manifests = `
{apiVersion: v1, kind: Namespace, metadata: {name: empty}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web, labels: {app: web}}, spec: {nodeName: a}, status: {podIP: 10.0.0.1}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: kube-system, name: dns}, spec: {nodeName: a}, status: {podIP: 10.0.0.2}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: bank, labels: {istio.io/dataplane-mode: ambient}}}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: bank, name: db, annotations: {ambient.istio.io/redirection: enabled}}, spec: {nodeName: a}, status: {podIP: 10.0.0.3}}
---
{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: bank, name: closed}, spec: {}}
`

// oneNode is an agent and a proxy. With no policy, the agent does not answer.
type oneNode struct {
	live.Access
	policy    *membership.Policy
	clash     []uint16
	proxyDown bool
}

func (n oneNode) Parts(context.Context) (live.Parts, error) {
	return live.Parts{
		Agents:  []live.Instance{{Part: live.Agent, Node: "a", Running: true, Ready: true}},
		Proxies: []live.Instance{{Part: live.Proxy, Node: "a", Running: !n.proxyDown, Ready: !n.proxyDown}},
	}, nil
}

func (n oneNode) AgentStatus(context.Context, live.Instance) (*status.Node, error) {
	if n.policy == nil {
		return nil, errors.New("forbidden")
	}
	return &status.Node{Membership: n.policy}, nil
}

func (n oneNode) Clashes(context.Context, live.Instance, string) (map[string][]uint16, error) {
	return map[string][]uint16{"web": n.clash}, nil
}

func (oneNode) Get(context.Context, live.Instance, int, string) ([]byte, error) {
	return []byte(`{"workloads": [{"namespace": "shop", "name": "web", "protocol": "TCP"}]}`), nil
}

func meshOf(t *testing.T, node oneNode, more ...string) *live.Mesh {
	t.Helper()
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "mesh.yaml"), []byte(strings.Join(append(more, manifests), "\n---\n")), 0o600))
	return &live.Mesh{Cluster: expect.Must(kube.New(kube.Config{Manifests: dir, StateDir: t.TempDir()})), Access: node}
}

func plan(t *testing.T, node oneNode, command string, more ...string) (*Change, error) {
	t.Helper()
	verb, name, _ := strings.Cut(command, " ")
	namespace, pod, _ := strings.Cut(name, "/")
	view := expect.Must(explain.Observe(t.Context(), meshOf(t, node, more...)))
	return Plan(t.Context(), view, health.Scope{Namespace: namespace, Pod: pod}, verb == "enroll")
}

func TestAPlanGoesByWhatTheAgentsReport(t *testing.T) {
	usual := membership.Default()
	with := func(change func(*membership.Policy)) oneNode {
		policy := usual
		change(&policy)
		return oneNode{policy: &policy}
	}
	excluding := with(func(p *membership.Policy) { p.ExcludeNamespaces = []string{"shop", "empty"} })
	selecting := func(text string) oneNode {
		return with(func(p *membership.Policy) { p.Selectors = expect.Must(membership.ParseSelectors(text)) })
	}
	for _, c := range []struct {
		node          oneNode
		command, want string
	}{
		{oneNode{policy: &usual}, "enroll shop", "moves [shop/web], breaks [], notes [], label ambient"},
		{oneNode{policy: &usual}, "enroll bank", "moves [], breaks [], notes [], label ambient"},
		{oneNode{policy: &usual}, "enroll kube-system", "namespace kube-system is excluded"},
		{oneNode{policy: &usual}, "enroll shop/none", "there is no pod shop/none"},
		{oneNode{policy: &usual}, "unenroll bank", "breaks [pod db would no longer be protected by AuthorizationPolicy bank/closed], notes [], label removed"},
		{oneNode{policy: &usual}, "unenroll bank/db", "label none"},
		{oneNode{policy: &usual, clash: []uint16{15006}}, "enroll shop", "breaks [pod web: it uses port 15006"},
		{oneNode{policy: &usual, proxyDown: true}, "enroll shop", "breaks [pod web: node a has no ready proxy"},
		{oneNode{}, "enroll shop", "moves [shop/web], breaks [], notes [an agent's selectors and excluded namespaces were not checked"},
		{excluding, "enroll shop", "namespace shop is excluded"},
		{excluding, "enroll shop/web", "pod shop/web cannot be enrolled: namespace shop is excluded"},
		{excluding, "enroll empty", "namespace empty is excluded"},
		{excluding, "enroll kube-system", "moves [kube-system/dns]"},
		{with(func(p *membership.Policy) { p.EnrollByDefault = true }), "unenroll bank", "label none"},
		{with(func(p *membership.Policy) { p.Revision = "canary" }), "enroll shop", "moves [], breaks [], notes [pod web stays as it is: the pod belongs to revision"},
		{selecting("[{podSelector: {matchLabels: {app: db}}}]"), "enroll shop", "moves [], breaks [], notes [pod web stays as it is: no selector matches"},
		{selecting("[{}]"), "unenroll bank/db", "pod bank/db would stay in the mesh: a selector matches every pod"},
	} {
		change, err := plan(t, c.node, c.command)
		got := fmt.Sprint(err)
		if err == nil {
			expect.NoError(t, change.Apply(t.Context()))
			cluster := change.view.Mesh.Cluster
			labels := expect.Must(kube.Get(t.Context(), cluster, resource.Namespaces, "", change.scope.Namespace)).Labels
			if change.scope.Pod != "" {
				labels = expect.Must(kube.Get(t.Context(), cluster, resource.Pods, change.scope.Namespace, change.scope.Pod)).Labels
			}
			got = fmt.Sprintf("moves %v, breaks %v, notes %v, label %s", change.Moving, change.Breaks, change.Notes, cmp.Or(labels[membership.ModeLabel], "removed"))
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.command, got, c.want)
		}
	}
}

func TestAChangeIsTrueOnceItsPodsAndEveryProxyAgree(t *testing.T) {
	change := expect.Must(plan(t, oneNode{}, "enroll shop"))
	member := membership.Decision{Member: true}
	for want, pod := range map[string]health.Pod{
		"[pod shop/web, of which its agent says: not yet] map[]": {Membership: membership.Decision{Detail: "not yet"}},
		"[pod shop/web: no certificate] map[]":                   {Membership: member, Problem: "no certificate"},
		"[word of pod shop/web from node a] map[]":               {Membership: member, Listeners: health.Unknown},
		"[] map[shop/web:true]":                                  {Membership: member, Listeners: health.ListenersUp, Annotation: status.Enabled},
	} {
		pod.Namespace, pod.Name, pod.Node = "shop", "web", "a"
		expect.Equal(t, "the progress", fmt.Sprint(change.progress([]health.Pod{pod})), want)
	}
	moved := map[string]bool{"shop/web": true}
	expect.Equal(t, "joining", expect.Must(change.proxyBehind(t.Context(), moved)), "the proxy on a to hear of shop/web")
	change.join = false
	expect.Equal(t, "leaving", expect.Must(change.proxyBehind(t.Context(), moved)), "")
}

func TestEnrollStopsForASharedGateway(t *testing.T) {
	const node = `{apiVersion: v1, kind: Node, metadata: {name: a, annotations: {k8s.ovn.org/l3-gateway-config: '{"default":{"mode":"shared"}}'}}}`
	for command, stops := range map[string]bool{"enroll shop": true, "enroll empty": true, "enroll bank": false, "unenroll shop": false} {
		breaks := fmt.Sprint(expect.Must(plan(t, oneNode{}, command, node)).Breaks)
		expect.Equal(t, command+" stops", strings.Contains(breaks, "routingViaHost"), stops)
	}
}

func TestAnUninstallNamesEachPolicyThatProtectsAnEnrolledPod(t *testing.T) {
	m := meshOf(t, oneNode{},
		`{apiVersion: v1, kind: Pod, metadata: {namespace: bank, name: vault, annotations: {ambient.istio.io/redirection: enabled}}, spec: {nodeName: a}, status: {podIP: 10.0.0.4}}`,
		`{apiVersion: security.istio.io/v1, kind: PeerAuthentication, metadata: {namespace: bank, name: strict}, spec: {mtls: {mode: STRICT}}}`,
		`{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {namespace: shop, name: idle}, spec: {}}`)
	expect.Equal(t, "the breaks", strings.Join(expect.Must(UninstallBreaks(t.Context(), m)), "\n"),
		"pod bank/db (and 1 more) would no longer be protected by AuthorizationPolicy bank/closed\n"+
			"pod bank/db (and 1 more) would no longer be protected by PeerAuthentication bank/strict")
}

func TestAnUninstallDoesNotTakeUnknownMeshWidePoliciesForNone(t *testing.T) {
	m := meshOf(t, oneNode{})
	annotate := func(namespace, name string, value *string) {
		pod := expect.Must(kube.Get(t.Context(), m.Cluster, resource.Pods, namespace, name))
		expect.NoError(t, m.Cluster.PatchPod(t.Context(), namespace, name, pod.UID, kube.Metadata{Annotations: map[string]*string{status.Annotation: value}}))
	}
	annotate("bank", "db", nil)
	expect.Equal(t, "breaks with no enrolled pod", len(expect.Must(UninstallBreaks(t.Context(), m))), 0)

	annotate("shop", "web", new(status.Enabled))
	_, err := UninstallBreaks(t.Context(), m)
	expect.Error(t, err, "mesh-wide policies")
}
