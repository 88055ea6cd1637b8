package mesh_test

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAChangeReachesOnlyWhomItSelects(t *testing.T) {
	scoped := func(key string, scope security.Scope) *policy {
		namespace, name, _ := strings.Cut(key, "/")
		return &policy{Namespace: namespace, Name: name, Scope: scope}
	}
	// entry is seen in one namespace.
	entry := func(name, namespace string, policies ...string) *svc {
		s := service(name)
		part := &workload.ServiceExtras_Part{Ports: []uint32{80}, ExportedTo: []string{namespace}, Policies: policies}
		s.Extensions = workload.Extend(nil, workload.ServiceExtension, &workload.ServiceExtras{Parts: []*workload.ServiceExtras_Part{part}})
		return s
	}
	kubernetes := &svc{Name: "db", Namespace: "shop", Hostname: "db.shop.svc.cluster.local"}
	base := []proto.Message{
		pod("web"), with(pod("db"), &wl{AuthorizationPolicies: []string{"shop/listed"}}), with(pod("vault"), &wl{Namespace: "bank"}),
		scoped("shop/listed", security.Scope_WORKLOAD_SELECTOR), scoped("shop/wide", security.Scope_NAMESPACE),
		scoped("shop/gate", security.Scope_WORKLOAD_SELECTOR), entry("api", "bank", "shop/gate"), kubernetes,
		in("api", &wl{Uid: "endpoint", Namespace: "shop"}),
	}
	// A step is a message to put, or the name of what is to go.
	for name, c := range map[string]struct {
		steps []any
		want  string
	}{
		"another namespace's policy":  {[]any{scoped("elsewhere/p", security.Scope_NAMESPACE)}, ""},
		"a policy that nobody lists":  {[]any{scoped("shop/p", security.Scope_WORKLOAD_SELECTOR)}, ""},
		"a policy sent again":         {[]any{scoped("shop/wide", security.Scope_NAMESPACE)}, ""},
		"a namespace's policy":        {[]any{scoped("bank/p", security.Scope_NAMESPACE)}, ">vault"},
		"the mesh's policy":           {[]any{scoped("root/p", security.Scope_GLOBAL)}, ">web >db >vault"},
		"a listed policy goes":        {[]any{"shop/listed"}, ">db"},
		"a policy narrows":            {[]any{scoped("shop/wide", security.Scope_WORKLOAD_SELECTOR)}, ">web >db"},
		"a policy widens":             {[]any{scoped("shop/listed", security.Scope_NAMESPACE)}, ">web >db"},
		"a policy comes and goes":     {[]any{scoped("bank/p", security.Scope_NAMESPACE), "bank/p"}, ">vault"},
		"an entry's policy":           {[]any{with(scoped("shop/gate", security.Scope_WORKLOAD_SELECTOR), &policy{DryRun: true})}, "vault>"},
		"an entry goes":               {[]any{"shop/api.example"}, "vault>"},
		"an entry moves its audience": {[]any{entry("api", "shop")}, "web> db> vault>"},
		"an entry's endpoint goes":    {[]any{"endpoint"}, "vault>"},
		"a Service becomes an entry":  {[]any{with(entry("db", "bank"), kubernetes)}, "vault>"},
		"a Service and a pod":         {[]any{"shop/" + kubernetes.Hostname, in("api", pod("new"))}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			var reach mesh.Reach
			store := mesh.NewStore()
			s := update(t, store, base...)
			defer store.Subscribe(reach.Add)()
			for _, step := range c.steps {
				if gone, ok := step.(string); ok {
					store.Update(func(tx *mesh.Tx) { tx.RemovePolicy(gone); tx.RemoveAddress(gone) })
				} else {
					update(t, store, step.(proto.Message))
				}
			}
			var got []string
			for _, name := range []string{"web", "db", "vault"} {
				w := s.Workload(pod(name).Uid)
				if reach.Inbound(w) {
					got = append(got, ">"+name)
				}
				if reach.Egress(w) {
					got = append(got, name+">")
				}
			}
			expect.Equal(t, "reached", strings.Join(got, " "), c.want)
		})
	}
}
