// Package health is the one judge of a mesh's pods and parts. Facts holds what the
// API and the parts report. Pure functions turn that into findings, each with its
// cause and remedy: Judge for status, enroll and explain, and Examine for doctor.
package health

import (
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// Facts is what is known of a mesh at one time.
type Facts struct {
	Now        time.Time
	Parts      live.Parts
	Pods       []*corev1.Pod
	Namespaces map[string]*corev1.Namespace
	// ControlInstalled tells a control that has lost its pods from one that runs in another cluster.
	ControlInstalled bool
	// Unread says what could not be listed, and Manifests what is wrong in the sandbox's files.
	Unread, Manifests []error

	Agents      []live.Answer[*status.Node]
	Memberships live.Memberships
	Proxies     []live.Answer[dump.Local]
	Subscribers []live.Answer[[]live.Subscriber]

	doctorFacts
}

// Scope is a namespace, or one pod of it. Empty means the whole mesh.
type Scope struct{ Namespace, Pod string }

// Status judges the parts, and the pods in scope. For one pod, only its node is asked.
func Status(ctx context.Context, m *live.Mesh, scope Scope) (*Report, error) {
	f, err := readObjects(ctx, m, scope)
	switch {
	case err != nil:
		return nil, err
	case f.Unread != nil:
		return nil, f.Unread[0]
	case scope.Namespace != "" && len(f.Namespaces) == 0:
		return nil, fmt.Errorf("there is no namespace %s", scope.Namespace)
	case scope.Pod != "" && len(f.Pods) == 0:
		return nil, fmt.Errorf("there is no pod %s/%s", scope.Namespace, scope.Pod)
	}
	asked := f.Parts
	if scope.Pod != "" {
		nodes := map[string]bool{f.Pods[0].Spec.NodeName: true}
		asked.Agents, asked.Proxies = live.OnNodes(asked.Agents, nodes), live.OnNodes(asked.Proxies, nodes)
	}
	f.Ask(ctx, m, asked, nil)
	return f.Judge(), context.Cause(ctx)
}

func readObjects(ctx context.Context, m *live.Mesh, scope Scope) (*Facts, error) {
	parts, err := m.Parts(ctx)
	if err != nil {
		return nil, err
	}
	f := &Facts{Parts: parts, Namespaces: map[string]*corev1.Namespace{}}
	f.Pods = list(ctx, f, m, resource.Pods, resource.Filter{Namespace: scope.Namespace, Name: scope.Pod})
	for _, namespace := range list(ctx, f, m, resource.Namespaces, resource.Filter{Name: scope.Namespace}) {
		f.Namespaces[namespace.Name] = namespace
	}
	if len(parts.Controls) == 0 {
		services, _ := kube.List(ctx, m.Cluster, resource.Services, resource.Filter{Labels: live.ControlSelector}) // Then it counts as elsewhere.
		f.ControlInstalled = len(services) > 0
	}
	f.Manifests = m.Cluster.Problems()
	return f, nil
}

func list[T resource.Object](ctx context.Context, f *Facts, m *live.Mesh, kind resource.Kind[T], filter resource.Filter) []T {
	objects, err := kube.List(ctx, m.Cluster, kind, filter)
	if err != nil {
		f.Unread = append(f.Unread, fmt.Errorf("listing every %s: %w", kind, err))
	}
	return objects
}

// Ask fills in what some instances report. A proxy's dump holds the whole mesh, so
// little of it is kept. Unless use is nil, it gets each whole dump first, one at a time.
func (f *Facts) Ask(ctx context.Context, m *live.Mesh, asked live.Parts, use func(live.Answer[dump.Dump])) {
	var asking sync.WaitGroup
	var using sync.Mutex
	asking.Go(func() { f.Agents = live.Ask(ctx, asked.Agents, m.AgentStatus) })
	asking.Go(func() { f.Subscribers = live.Ask(ctx, asked.Controls, m.Subscribers) })
	f.Proxies = live.Ask(ctx, asked.Proxies, func(ctx context.Context, in live.Instance) (dump.Local, error) {
		held, err := m.ConfigDump(ctx, in)
		if use != nil {
			using.Lock()
			defer using.Unlock()
			use(live.Answer[dump.Dump]{Instance: in, Value: held, Err: err})
		}
		return withoutBulk(held.Local), err
	})
	asking.Wait()
	f.Now, f.Memberships = time.Now(), live.MembershipsOf(f.Agents)
}

func withoutBulk(local dump.Local) dump.Local {
	local.Config = nil
	for uid, pod := range local.Pods {
		local.Pods[uid] = dump.Pod{Info: pod.Info}
	}
	for _, identity := range local.Certificates {
		for _, certs := range [][]dump.Certificate{identity.CertChain, identity.RootCerts} {
			for i := range certs {
				certs[i].PEM = nil
			}
		}
	}
	return local
}
