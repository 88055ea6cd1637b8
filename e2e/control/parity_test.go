//go:build e2e

package control

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/corpus"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

var (
	seeds    = flag.Int("seeds", 12, "how many random clusters to compare with istiod")
	patience = flag.Duration("patience", time.Minute, "how long control and istiod get to agree on one cluster")
)

// Control and istiod watch one API server while each cluster is created and
// deleted. Both must arrive at a fresh translation of what the server holds, so
// neither can pass by being behind.
func TestResourcesEqualIstiods(t *testing.T) {
	istiod, charts := lab.Peer(t, "ISTIOD_BIN"), lab.Peer(t, "ISTIO_CHARTS_DIR")
	c := newCluster(t)
	expect.NoError(t, c.InstallIstioCRDs(t.Context(), charts))
	expect.NoError(t, c.DefineGateways(t.Context()))
	api := newObjects(t, c)

	cases, err := corpus.Cases()
	expect.NoError(t, err)
	cases = slices.DeleteFunc(cases, func(c corpus.Case) bool { return c.Invalid })
	var settings []corpus.Settings
	for _, c := range cases {
		if !slices.Contains(settings, c.Settings) {
			settings = append(settings, c.Settings)
		}
	}
	for seed := range *seeds {
		random := corpus.Random(uint64(seed))
		random.Settings = settings[seed%len(settings)]
		cases = append(cases, random)
	}

	for i, s := range settings {
		t.Run(fmt.Sprint("settings ", i), func(t *testing.T) {
			options := translate.Options{DryRunPolicies: s.DryRunPolicies, AutoAllowWaypoints: s.AutoAllowWaypoints}
			expect.NoError(t, options.ReadMeshConfig([]byte(s.MeshConfig)))
			control := c.startBoth(t, istiod, s)
			ours, theirs := c.follow(t, control), c.followIstiod(t)
			for _, one := range cases {
				if one.Settings != s {
					continue
				}
				t.Run(one.Name, func(t *testing.T) {
					api.create(t, one)
					expect.Wait{Limit: *patience, Pauses: slowly.Pauses}.Soon(t, "control and istiod agree", func() error {
						all, listErr := api.list(t.Context())
						fromControl, controlErr := ours.Resources()
						fromIstiod, istiodErr := theirs.Resources()
						if err := errors.Join(listErr, controlErr, istiodErr); err != nil {
							return err
						}
						translator := translate.New(options)
						for _, o := range all {
							translator.Set(o)
						}
						want := translator.Flush()
						maps.DeleteFunc(want.Addresses, func(_ string, a *workload.Address) bool { return a == nil })
						maps.DeleteFunc(want.Policies, func(_ string, p *security.Authorization) bool { return p == nil })
						return errors.Join(compare("control", want, fromControl, nil), compare("istiod", want, fromIstiod, one.Differs))
					})
				})
			}
		})
	}
}

// startBoth starts istiod first, so control also has to take over its root.
func (c *cluster) startBoth(t *testing.T, istiod string, s corpus.Settings) *replica {
	configMaps := c.Client.CoreV1().ConfigMaps(system)
	_ = configMaps.Delete(t.Context(), "istio", metav1.DeleteOptions{}) // It is missing the first time.
	_, err := configMaps.Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "istio"}, Data: map[string]string{"mesh": s.MeshConfig},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	peer, err := c.StartIstiod(t.Context(), istiod,
		"REVISION=default",
		"AMBIENT_ENABLE_STATUS=false",
		fmt.Sprint("PILOT_AUTO_ALLOW_WAYPOINT_POLICY=", s.AutoAllowWaypoints),
		fmt.Sprint("AMBIENT_ENABLE_DRY_RUN_AUTHORIZATION_POLICY=", s.DryRunPolicies))
	expect.NoError(t, err)
	t.Cleanup(peer.Stop)

	file := filepath.Join(t.TempDir(), "mesh.yaml")
	expect.NoError(t, os.WriteFile(file, []byte(s.MeshConfig), 0o600))
	return c.startControl(t, 0, "--mesh-config", file,
		fmt.Sprint("--auto-allow-waypoints=", s.AutoAllowWaypoints), fmt.Sprint("--dry-run-policies=", s.DryRunPolicies))
}

// compare demands that the named resources differ and that all others are equal.
func compare(who string, want, got translate.Resources, differs []string) error {
	var faults []error
	wanted, held := normalize(want), normalize(got)
	for _, name := range sets.List(sets.KeySet(wanted).Union(sets.KeySet(held))) {
		diff := cmp.Diff(wanted[name], held[name])
		if listed := slices.Contains(differs, name); listed && diff == "" {
			faults = append(faults, fmt.Errorf("%s does not differ on %s, which is listed as a difference", who, name))
		} else if !listed && diff != "" {
			faults = append(faults, fmt.Errorf("%s (-translated +%s):\n%s", name, who, diff))
		}
	}
	return errors.Join(faults...)
}

// normalize removes order and repetition from the three lists in which istiod
// has them by accident. None of them can change a verdict. It also removes our extras.
func normalize(r translate.Resources) map[string]corpus.Fields {
	out := map[string]corpus.Fields{}
	for name, address := range r.Addresses {
		address = proto.CloneOf(address)
		if s := address.GetService(); s != nil {
			s.Extensions = nil
		}
		if w := address.GetWorkload(); w != nil {
			w.Extensions = slices.DeleteFunc(w.Extensions, func(e *workload.Extension) bool { return e.Name == workload.WorkloadExtension })
			first := slices.IndexFunc(w.AuthorizationPolicies, isWaypointPolicy)
			if first >= 0 {
				w.AuthorizationPolicies = append(w.AuthorizationPolicies[:first], sets.List(sets.New(w.AuthorizationPolicies[first:]...))...)
			}
		}
		out[name] = corpus.Render(address)
	}
	for name, policy := range r.Policies {
		policy = proto.CloneOf(policy)
		for _, group := range policy.Groups {
			if isWaypointPolicy(name) {
				match := group.Rules[0].Matches[0]
				match.Principals = sortedSet(match.Principals)
			} else if strings.Contains(name, "/converted_peer_authentication_") {
				group.Rules = sortedSet(group.Rules)
			}
		}
		out[name] = corpus.Render(policy)
	}
	return out
}

func isWaypointPolicy(name string) bool { return strings.Contains(name, "/istio_allow_waypoint_") }

func sortedSet[M proto.Message](list []M) []M {
	text := func(m M) string { return fmt.Sprint(corpus.Render(m)) }
	slices.SortFunc(list, func(a, b M) int { return strings.Compare(text(a), text(b)) })
	return slices.CompactFunc(list, func(a, b M) bool { return text(a) == text(b) })
}
