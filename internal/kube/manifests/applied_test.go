package manifests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestControllersStandForOnePodEach(t *testing.T) {
	const template = "template: {metadata: {labels: {app: a}}, spec: {serviceAccountName: sa, containers: [{name: c}]}}"
	file := filepath.Join(t.TempDir(), "rendered")
	load := func(text string) (Snapshot, error) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return LoadApplied("shop", file)
	}
	snapshot, err := load(`
- {apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, spec: {replicas: 3, ` + template + `}}
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: a, namespace: other}, spec: {` + template + `}}
- {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: a}, spec: {` + template + `}}
- {apiVersion: batch/v1, kind: Job, metadata: {name: a}, spec: {` + template + `}}
- {apiVersion: batch/v1, kind: CronJob, metadata: {name: a}, spec: {jobTemplate: {spec: {` + template + `}}}}
`)
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, pod := range Objects(snapshot, resource.Pods) {
		if names = append(names, pod.Namespace+"/"+pod.Name); pod.Labels["app"] != "a" || pod.Spec.ServiceAccountName != "sa" {
			t.Errorf("%s is not as its template says: %v", pod.Name, pod)
		}
	}
	if got, want := strings.Join(names, " "), "other/a-0 shop/a-cronjob shop/a-daemonset shop/a-deployment shop/a-job"; got != want {
		t.Errorf("got the pods %s, want %s", got, want)
	}
	const head = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: a}\nspec:\n"
	for text, want := range map[string]string{
		head + "  replicas: 1\n":                                "rendered:1: Deployment a: spec.template is missing",
		head + "  template:\n    spec:\n      serviceAcount: a": `rendered:7: Pod: unknown field "spec.serviceAcount"`,
	} {
		if _, err := load(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func writeFiles(t *testing.T, texts ...string) (paths []string) {
	for _, text := range texts {
		paths = append(paths, filepath.Join(t.TempDir(), "f.yaml"))
		expect.NoError(t, os.WriteFile(paths[len(paths)-1], []byte(text), 0o600))
	}
	return paths
}

func TestFilesAreAppliedInOrderAndAsKubectlReadsThem(t *testing.T) {
	namespace := func(team string) string {
		return "---\n{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: " + team + "}}}\n"
	}
	snapshot, err := LoadApplied("shop", writeFiles(t,
		namespace("first")+namespace("second"),
		"{apiVersion: v1, kind: Secret, metadata: {name: s}, sops: {version: 3.9.0}}",
		"{apiVersion: v1, kind: Pod, metadata: {generateName: smoke-}, spec: {containers: [{name: c, tty: yes}]}}",
		"{apiVersion: example.test/v1, kind: Monitor, metadata: {name: m, labels: {a: b, a: c}}}",
		"{apiVersion: v1, kind: ReplicationController, metadata: {name: rc}, spec: {template: {spec: {containers: [{name: c}]}}}}",
		namespace("last"),
	)...)
	expect.NoError(t, err)
	expect.Equal(t, "the label", Objects(snapshot, resource.Namespaces)[0].Labels["team"], "last")
	expect.Equal(t, "pods", len(Objects(snapshot, resource.Pods)), 2)
}

func TestAFileThatExpandsHugelyIsRefusedAndALargeMappingIsRead(t *testing.T) {
	const pod = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: x\n  annotations:\n"
	var keys strings.Builder
	for i := range 50_000 {
		fmt.Fprintf(&keys, "    k%d: v\n", i)
	}
	for text, want := range map[string]string{
		pod + keys.String():                      "",
		pod + strings.Repeat("    k: v\n", 5000): "",
		"{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: x}, spec: {replicas: 32, template: {spec: {containers: [{name: a, args: [&a " +
			strings.Repeat("x", 1000) + strings.Repeat(",*a", 1000) + "]}]}}}}": "its replicas make the file",
		"a: &a [*a]": "contains itself",
		"a: [&a " + strings.Repeat("x", 100_000) + strings.Repeat(",*a", 20_000) + "]": "f.yaml:1: aliases make the file",
	} {
		_, err := LoadApplied("shop", writeFiles(t, text)...)
		expect.Error(t, err, want)
	}
}
