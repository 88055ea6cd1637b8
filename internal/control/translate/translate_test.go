package translate

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/corpus"
)

func decode(t testing.TB, c corpus.Case) []metav1.Object {
	t.Helper()
	objects, err := c.Decode()
	if err != nil {
		t.Fatal(err)
	}
	return objects
}

func render(r Resources, name string) corpus.Fields {
	switch address := r.Addresses[name]; {
	case address.GetWorkload() != nil:
		return corpus.Render(address.GetWorkload())
	case address.GetService() != nil:
		return corpus.Render(address.GetService())
	case r.Policies[name] != nil:
		return corpus.Render(r.Policies[name])
	}
	return nil
}

func mustEqual(t *testing.T, when string, want, got Resources) {
	t.Helper()
	check := func(name string) {
		if !proto.Equal(want.Addresses[name], got.Addresses[name]) || !proto.Equal(want.Policies[name], got.Policies[name]) {
			t.Fatalf("%s, %s differs (-want +got):\n%s", when, name, cmp.Diff(render(want, name), render(got, name)))
		}
	}
	for _, r := range []Resources{want, got} {
		for name := range r.Addresses {
			check(name)
		}
		for name := range r.Policies {
			check(name)
		}
	}
}

func TestWrittenCases(t *testing.T) {
	cases, err := corpus.Cases()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range cases {
		t.Run(c.Name, func(t *testing.T) {
			options := Options{DryRunPolicies: c.DryRunPolicies, AutoAllowWaypoints: c.AutoAllowWaypoints}
			if err := options.ReadMeshConfig([]byte(c.MeshConfig)); err != nil {
				t.Fatal(err)
			}
			objects := decode(t, c)
			resources, reports := translateAll(options, objects)
			for name, want := range c.Want {
				got := render(resources, name)
				if (got == nil) != (want == nil) {
					t.Errorf("%s is %v, want %v", name, got, want)
				}
				for field := range want {
					if diff := cmp.Diff(want[field], got[field]); diff != "" {
						t.Errorf("%s, field %s (-want +got):\n%s", name, field, diff)
					}
				}
			}
			for _, r := range reports {
				name := r.Kind + " " + refOf(r.Object).String()
				if want := c.Problems[name]; !strings.Contains(r.Problem, want) || want == "" && r.Problem != "" {
					t.Errorf("%s has problem %q, want %q", name, r.Problem, want)
				}
				delete(c.Problems, name)
			}
			if len(c.Problems) > 0 {
				t.Errorf("not reported: %v", c.Problems)
			}

			for _, o := range objects {
				Trim(o)
			}
			slices.Reverse(objects)
			trimmed, _ := translateAll(options, objects)
			mustEqual(t, "with the objects trimmed and in reverse order", resources, trimmed)
		})
	}
}

func TestChangesAddUpToAFreshTranslation(t *testing.T) {
	const meshConfig = `
discoverySelectors: [{matchExpressions: [{key: istio.io/ingress-use-waypoint, operator: DoesNotExist}]}]
serviceEntryVisibility: {policies: [{visibility: NAMESPACE, matchingRules: [{namespaceSelector: {matchLabels: {team: red}}}]}]}`
	for seed := range uint64(4) {
		options := Options{AutoAllowWaypoints: seed&1 != 0}
		if seed&2 != 0 {
			if err := options.ReadMeshConfig([]byte(meshConfig)); err != nil {
				t.Fatal(err)
			}
		}
		var versions []metav1.Object
		for i := range uint64(5) {
			versions = append(versions, decode(t, corpus.RandomBeyondIstio(seed*5+i))...)
		}
		random := rand.New(rand.NewPCG(seed, 1))
		translator, held := New(options), newResources()
		var present []metav1.Object
		for step := range 800 {
			o := versions[random.IntN(len(versions))]
			present = slices.DeleteFunc(present, func(p metav1.Object) bool {
				return reflect.TypeOf(p) == reflect.TypeOf(o) && refOf(p) == refOf(o)
			})
			if random.IntN(5) == 0 {
				translator.Remove(o)
			} else {
				translator.Set(o)
				present = append(present, o)
			}
			if random.IntN(2) == 0 {
				held.apply(translator.Flush())
				want, _ := translateAll(options, present)
				mustEqual(t, fmt.Sprintf("seed %d, step %d, after a change to %T %s", seed, step, o, refOf(o)), want, held)
			}
		}

		for _, o := range present {
			translator.Remove(o)
		}
		held.apply(translator.Flush())
		mustEqual(t, "with everything removed", newResources(), held)
		for state, i := reflect.ValueOf(*translator), 0; i < state.NumField(); i++ {
			if field := state.Field(i); field.Kind() == reflect.Map && field.Len() > 0 {
				t.Errorf("with everything removed, %s still has %d entries", state.Type().Field(i).Name, field.Len())
			}
		}
	}
}

// largeCluster has all its pods in one namespace, ten to a Service, and a label
// that every pod and every selector shares.
func largeCluster(pods int) (*Translator, *corev1.Pod) {
	t := New(Options{})
	var pod *corev1.Pod
	for i := range pods {
		labels := map[string]string{"release": "shop", "app": fmt.Sprint("app", i/10)}
		pod = &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint("pod", i), Labels: labels},
			Spec:       corev1.PodSpec{NodeName: fmt.Sprint("node", i/100)},
			Status:     corev1.PodStatus{PodIP: fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255)},
		}
		t.Set(pod)
		if i%10 == 0 {
			t.Set(&corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: labels["app"]}, Spec: corev1.ServiceSpec{Selector: labels}})
		}
	}
	t.Flush()
	return t, pod
}

func TestOnePodChangeTouchesOneResourceAndFewSelectors(t *testing.T) {
	translator, pod := largeCluster(5000)
	translator.Set(pod)
	if changes := translator.Flush(); len(changes.Addresses) != 1 || len(changes.Policies) != 0 {
		t.Errorf("one pod changed %d addresses and %d policies", len(changes.Addresses), len(changes.Policies))
	}
	for pair, selectors := range translator.serviceMatcher.filed {
		if len(selectors) > 1 {
			t.Errorf("a pod with the label %v is tried against %d selectors", pair, len(selectors))
		}
	}
}

func BenchmarkPodChange(b *testing.B) {
	for _, pods := range []int{10_000, 100_000} {
		b.Run(fmt.Sprint(pods), func(b *testing.B) {
			translator, pod := largeCluster(pods)
			for b.Loop() {
				translator.Set(pod)
				translator.Flush()
			}
		})
	}
}

func TestANodeRunsOnlyTheAccountsOfItsLivePods(t *testing.T) {
	translator := New(Options{})
	objects := decode(t, corpus.Case{Objects: []corpus.Fields{
		{"Pod": "a/starting", "spec": corpus.Fields{"nodeName": "n1", "serviceAccountName": "web"}},
		{"Pod": "a/failed", "spec": corpus.Fields{"nodeName": "n1", "serviceAccountName": "db"}, "status": corpus.Fields{"phase": "Failed"}},
		{"Pod": "a/unscheduled", "spec": corpus.Fields{"serviceAccountName": "web"}},
	}})
	for _, o := range objects {
		translator.Set(o)
	}
	for query, want := range map[[3]string]bool{{"n1", "a", "web"}: true, {"n2", "a", "web"}: false, {"n1", "b", "web"}: false, {"n1", "a", "db"}: false, {"", "a", "web"}: false} {
		if got := translator.RunsOn(query[0], query[1], query[2]); got != want {
			t.Errorf("RunsOn%v = %v", query, got)
		}
	}
	if translator.Remove(objects[0]); translator.RunsOn("n1", "a", "web") {
		t.Error("a deleted pod still counts")
	}
}

func TestBadMeshConfigIsRefusedWhole(t *testing.T) {
	for _, text := range []string{
		"trustDomain: a\nserviceEntryVisibility: {defaultVisibility: private}",
		"trustDomain: a\ndiscoverySelectors: [{matchExpressions: [{key: a, operator: Is}]}]",
		"trustDomain: [a",
	} {
		var options Options
		if err := options.ReadMeshConfig([]byte(text)); err == nil || options.TrustDomain != "" {
			t.Errorf("%q gave error %v and trust domain %q", text, err, options.TrustDomain)
		}
	}
}

func TestAMeshSettingWithNoEffectIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"": "",
		"trustDomain: a\nrootNamespace: b\ndiscoverySelectors: []":      "",
		"outboundTrafficPolicy: {mode: REGISTRY_ONLY}":                  "",
		"outboundTrafficPolicy: {mode: REGISTRY_ONLY, egressProxy: {}}": "egressProxy",
		"trustDomain: a\ntrustDomainAliases: [b]":                       "trustDomainAliases",
	} {
		if err := CheckMeshConfig([]byte(text)); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}

func TestKindsAreThoseThatATranslatorReads(t *testing.T) {
	for _, kind := range resource.All {
		o := kind.NewObject()
		o.SetName("one")
		o.SetLabels(map[string]string{corev1.LabelTopologyRegion: "north"})
		translator := New(Options{})
		translator.Set(o)
		read := !reflect.DeepEqual(translator, New(Options{}))
		if listed := slices.Contains(Kinds, kind); read != listed {
			t.Errorf("%s: read = %t, listed = %t", kind, read, listed)
		}
	}
}

// apply lays changes over r, as the xDS server does.
func (r Resources) apply(changes Resources) {
	maps.Copy(r.Addresses, changes.Addresses)
	maps.DeleteFunc(r.Addresses, func(_ string, a *workload.Address) bool { return a == nil })
	maps.Copy(r.Policies, changes.Policies)
	maps.DeleteFunc(r.Policies, func(_ string, p *security.Authorization) bool { return p == nil })
}

func newResources() Resources {
	return Resources{map[string]*workload.Address{}, map[string]*security.Authorization{}}
}

// translateAll translates a whole cluster at once.
func translateAll(options Options, objects []metav1.Object) (Resources, []Report) {
	t := New(options)
	for _, o := range objects {
		t.Set(o)
	}
	all := newResources()
	all.apply(t.Flush())
	return all, t.Reports()
}
