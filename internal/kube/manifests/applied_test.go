package manifests

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

func TestControllersStandForOnePodEach(t *testing.T) {
	const template = "template: {metadata: {labels: {app: a}}, spec: {serviceAccountName: sa, containers: [{name: c}]}}"
	file := filepath.Join(t.TempDir(), "rendered")
	load := func(text string) (Snapshot, error) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return LoadApplied(file, "shop")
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
	if got, want := strings.Join(names, " "), "other/a-statefulset shop/a-cronjob shop/a-daemonset shop/a-deployment shop/a-job"; got != want {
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
