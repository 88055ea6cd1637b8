package translate

import (
	"slices"
	"testing"

	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/testkit/corpus"
)

// refusesPlaintext evaluates the few kinds of match that a PeerAuthentication yields.
func refusesPlaintext(policy *security.Authorization, port uint32) bool {
	return slices.ContainsFunc(policy.Groups, func(g *security.Group) bool {
		return !slices.ContainsFunc(g.Rules, func(clause *security.Rules) bool {
			m := clause.Matches[0]
			return slices.Contains(m.NotDestinationPorts, port) || len(m.DestinationPorts) > 0 && !slices.Contains(m.DestinationPorts, port)
		})
	})
}

func TestEveryMixOfModesFollowsTheNarrowestThatIsSet(t *testing.T) {
	type fields = corpus.Fields
	modes := []string{"absent", "UNSET", "DISABLE", "PERMISSIVE", "STRICT"}
	for n := range 5 * 5 * 4 * 5 {
		mesh, namespace, workload, port := modes[n%5], modes[n/5%5], modes[1+n/25%4], modes[n/100]
		spec := fields{"selector": fields{"matchLabels": fields{"app": "x"}}, "mtls": fields{"mode": workload}}
		if port != "absent" {
			spec["portLevelMtls"] = fields{"80": fields{"mode": port}}
		}
		objects := []fields{{"Pod": "a/p", "labels": fields{"app": "x"}, "ip": "10.1.0.1"}, {"PeerAuthentication": "a/own", "spec": spec}}
		for name, mode := range map[string]string{"istio-system/mesh": mesh, "a/wide": namespace} {
			if mode != "absent" {
				objects = append(objects, fields{"PeerAuthentication": name, "spec": fields{"mtls": fields{"mode": mode}}})
			}
		}
		resources, _ := translateAll(Options{}, decode(t, corpus.Case{Objects: objects}))

		for number, levels := range map[uint32][]string{80: {port, workload, namespace, mesh}, 81: {workload, namespace, mesh}} {
			set := slices.IndexFunc(levels, func(mode string) bool { return mode != "absent" && mode != "UNSET" })
			want, got := set >= 0 && levels[set] == "STRICT", false
			for _, name := range resources.Addresses["Kubernetes//Pod/a/p"].GetWorkload().GetAuthorizationPolicies() {
				if resources.Policies[name] == nil {
					t.Fatalf("modes %v: the pod names %s, which is not sent", levels, name)
				}
				got = got || refusesPlaintext(resources.Policies[name], number)
			}
			if got != want {
				t.Errorf("modes %v, narrowest first: plaintext refused = %v", levels, got)
			}
		}
	}
}
