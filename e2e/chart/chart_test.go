//go:build e2e

// These tests give the chart to a real API server with no nodes.
package chart_test

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/e2e/lab"
)

const chart = "../../charts/ambientd"

// everything turns on each optional object, and gives free text and numbers wherever they are allowed.
var everything = []string{
	"--set", "platform=gke,networkPolicy=true,revision=canary,image.pullSecrets={registry}",
	"--set", "agent.taint=cni.istio.io/not-ready,agent.repairMode=delete,agent.nodeSelector.pool=mesh",
	"--set", "control.signer.name=example.test/mesh,control.signer.approve=true,control.signer.rootsConfigMap=roots",
	"--set", "control.meshConfig.trustDomain=example.test,control.serverNames={mesh.example.test},control.updateStrategy.type=Recreate",
	"--set-json", `agent.selectors=[{"podSelector":{"matchLabels":{"mesh":"true"}}}]`,
	"--set-json", `proxy.env={"HTTP2_STREAM_WINDOW_SIZE":4194304,"EMPTY":"","OFF":false,"TEXT":"a: \"b\"\n# c"}`,
}

type object = map[string]any

func helmTemplate(args ...string) (string, error) {
	out, err := exec.Command("helm", append([]string{"template", "ambientd", chart, "-n", "mesh", "--no-hooks"}, args...)...).CombinedOutput()
	return string(out), err
}

// render returns the chart's objects by "Kind/name".
func render(t *testing.T, args ...string) map[string]object {
	t.Helper()
	out, err := helmTemplate(args...)
	if err != nil {
		t.Fatalf("helm template %v: %v: %s", args, err, out)
	}
	objects := map[string]object{}
	for document := range strings.SplitSeq(out, "\n---\n") {
		var o object
		if err := yaml.UnmarshalStrict([]byte(document), &o); err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		if o != nil {
			objects[key(o)] = o
		}
	}
	return objects
}

func key(o object) string { return fmt.Sprint(o["kind"], "/", at(o, "metadata", "name")) }

func at(v any, path ...string) any {
	for _, name := range path {
		o, _ := v.(object)
		v = o[name]
	}
	return v
}

func toJSON(v any) string {
	data, _ := json.Marshal(v) // it came from JSON
	return string(data)
}

// differences lists the rendered fields that the stored object lacks or holds differently.
func differences(path string, rendered, stored any) (found []string) {
	switch r := rendered.(type) {
	case object:
		if s, ok := stored.(object); ok {
			for name := range r {
				found = append(found, differences(path+"."+name, r[name], s[name])...)
			}
			return found
		}
	case []any:
		if s, ok := stored.([]any); ok && len(s) == len(r) {
			for i := range r {
				found = append(found, differences(fmt.Sprintf("%s[%d]", path, i), r[i], s[i])...)
			}
			return found
		}
	default:
		if rendered != nil && rendered == stored {
			return nil
		}
	}
	return []string{fmt.Sprintf("%s is rendered as %s and stored as %s", path, toJSON(rendered), toJSON(stored))}
}

func TestWithAnAPIServer(t *testing.T) {
	c := lab.New(t, lab.Options{APIOnly: true})
	if err := c.EnsureNamespace(t.Context(), "mesh"); err != nil {
		t.Fatal(err)
	}
	t.Run("no rendered field changes when stored", func(t *testing.T) { checkNoDrift(t, c) })
	t.Run("definitions are added but never replaced or removed", func(t *testing.T) { checkDefinitions(t, c) })
	t.Run("a proxy that istiod does not trust is refused", func(t *testing.T) { checkTrust(t, c) })
	t.Run("cleanup leaves out virtual nodes", func(t *testing.T) { checkCleanupNodes(t, c) })
}

func checkNoDrift(t *testing.T, c *lab.Cluster) {
	for _, args := range [][]string{{"--set", "crds=always"}, {"--set", "preset=dataplane,platform=openshift,agent.cni.provider=none"},
		{"--set", "preset=cleanup,cleanup.nodes={a}"}, everything} {
		rendered := render(t, args...)
		cmd := c.Command(t.Context(), "kubectl", "create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-")
		var input, stderr strings.Builder
		for _, o := range rendered {
			input.WriteString(toJSON(o))
		}
		cmd.Stdin, cmd.Stderr = strings.NewReader(input.String()), &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%v: %v: %s", args, err, &stderr)
		}
		stored := map[string]object{}
		for decoder := json.NewDecoder(strings.NewReader(string(out))); decoder.More(); {
			var o object
			if err := decoder.Decode(&o); err != nil {
				t.Fatal(err)
			}
			stored[key(o)] = o
		}
		for name := range rendered {
			for _, difference := range differences(name, rendered[name], stored[name]) {
				t.Errorf("%v: %s", args, difference)
			}
		}
	}
}

func checkDefinitions(t *testing.T, c *lab.Cluster) {
	must := func(out string, err error) string {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return out
	}
	must("", c.Apply(t.Context(), `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "serviceentries.networking.istio.io"},
		"spec": {"group": "networking.istio.io", "scope": "Namespaced", "names": {"kind": "ServiceEntry", "plural": "serviceentries"},
			"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`))
	definitions := func() string {
		return must(c.Kubectl(t.Context(), "get", "crd", "-o", `jsonpath={range .items[*]}{.metadata.name} {.metadata.uid} {.metadata.generation}{"\n"}{end}`))
	}
	theirs := definitions()

	must(c.Helm(t.Context(), "install", "ambientd", chart, "-n", "mesh"))
	installed := definitions()
	if strings.Count(installed, "\n") != 5 || !strings.Contains(installed, theirs) {
		t.Fatalf("want four new definitions beside an untouched %sgot:\n%s", theirs, installed)
	}
	must(c.Kubectl(t.Context(), "wait", "--for=condition=Established", "--timeout=5m", "crd", "--all"))
	misspelt := `{"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": {"name": "p"}, "spec": {"rules": [{"form": []}]}}`
	if err := c.Apply(t.Context(), misspelt); !strings.Contains(fmt.Sprint(err), "form") {
		t.Errorf("a misspelt rule, which would allow everything, gave: %v", err)
	}

	for _, step := range [][]string{{"upgrade", "ambientd", chart}, {"rollback", "ambientd"}, {"uninstall", "ambientd"}} {
		must(c.Helm(t.Context(), append(step, "-n", "mesh", "--no-hooks")...))
		if now := definitions(); now != installed {
			t.Fatalf("helm %s changed the definitions from\n%sto\n%s", step[0], installed, now)
		}
		// Helm 3 refuses to roll back to an object that exists and is not in the present manifest.
		if step[0] == "upgrade" {
			if n := strings.Count(must(c.Helm(t.Context(), "get", "manifest", "ambientd", "-n", "mesh")), definition); n != 4 {
				t.Errorf("the upgraded release holds %d definitions, not its 4", n)
			}
		}
	}

	// These are the labels that kubectl adds with Istio's own definition.
	must(c.Kubectl(t.Context(), "label", "crd", "workloadgroups.networking.istio.io", "app=istio-pilot", "chart=istio"))
	if n := strings.Count(must(c.Helm(t.Context(), "install", "ambientd", chart, "-n", "mesh", "--dry-run=server")), definition); n != 3 {
		t.Errorf("with one replaced by Istio's, %d definitions are rendered, not 3", n)
	}
}

const definition = "\nkind: CustomResourceDefinition\n"

func TestPresetsAndSwitchesChooseTheParts(t *testing.T) {
	for values, want := range map[string][]string{
		"preset=full":                       {"DaemonSet/ambientd-agent", "DaemonSet/ambientd-proxy", "Deployment/ambientd-control"},
		"preset=agent":                      {"DaemonSet/ambientd-agent"},
		"preset=proxy":                      {"DaemonSet/ztunnel"},
		"preset=dataplane":                  {"DaemonSet/ambientd-agent", "DaemonSet/ztunnel"},
		"preset=cleanup,cleanup.nodes={a}":  {"Job/ambientd-cleanup-a-ca978112"},
		"proxy.enabled=false":               {"DaemonSet/ambientd-agent", "Deployment/ambientd-control"},
		"preset=proxy,control.enabled=true": {"DaemonSet/ambientd-proxy", "Deployment/ambientd-control"},
	} {
		var got []string
		for name, o := range render(t, "--set", values) {
			if at(o, "spec", "template") != nil || o["kind"] == "CustomResourceDefinition" {
				got = append(got, name)
			}
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("%s renders %v, want %v", values, got, want)
		}
	}
}

func TestEachChangeOfASettingRollsThePods(t *testing.T) {
	for workload, settings := range map[string][]string{
		"DaemonSet/ambientd-agent":    {"agent.dnsCapture=false", "agent.excludeNamespaces={a}", "agent.excludeNamespaces={b}", "platform=k3s", "agent.cni.mode=chained"},
		"DaemonSet/ambientd-proxy":    {"proxy.env.A=0", "proxy.env.A=1", "logLevel=debug"},
		"Deployment/ambientd-control": {"control.meshConfig.trustDomain=a", "control.meshConfig.trustDomain=b", "control.certTTL=1h"},
	} {
		seen := map[string]string{}
		for _, setting := range append(settings, "preset=full") {
			template := toJSON(at(render(t, "--set", setting)[workload], "spec", "template"))
			if other, ok := seen[template]; ok {
				t.Errorf("%s has the same pod template with %s as with %s", workload, setting, other)
			}
			seen[template] = setting
		}
	}
}

func TestValuesReachThePodsAsWritten(t *testing.T) {
	proxy := toJSON(render(t, everything...)["DaemonSet/ambientd-proxy"])
	for _, want := range []string{`"value":"4194304"`, `{"name":"OFF","value":"false"}`, `"value":"a: \"b\"\n# c"`} {
		if !strings.Contains(proxy, want) {
			t.Errorf("no %s in %s", want, proxy)
		}
	}
}

func TestPlatformsSetThePathsThatUsersLeaveOut(t *testing.T) {
	agent := toJSON(render(t, "--set", "platform=k3s,agent.cni.binDir=/mine")["DaemonSet/ambientd-agent"])
	for _, want := range []string{"/mine", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "/var/run/netns"} {
		if !strings.Contains(agent, `"path":"`+want+`"`) {
			t.Errorf("no host path %s in %s", want, agent)
		}
	}
}

func TestAgentMayChangeNodesOrEvictOnlyWhenAskedTo(t *testing.T) {
	plain, asked := toJSON(render(t)["ClusterRole/ambientd-agent"]), toJSON(render(t, everything...)["ClusterRole/ambientd-agent"])
	for _, rule := range []string{`["nodes"],"verbs":["patch"]`, `["pods/eviction"]`} {
		if strings.Contains(plain, rule) || !strings.Contains(asked, rule) {
			t.Errorf("want %s only in the second of\n%s\n%s", rule, plain, asked)
		}
	}
}

// "helm upgrade --reuse-values" keeps the first release's maxUnavailable of 1.
func TestTheAgentSurgesWhateverItsValuesSay(t *testing.T) {
	const prefix = "agent.updateStrategy.rollingUpdate."
	for want, settings := range map[string][]string{
		`{"maxSurge":1,"maxUnavailable":0}`:     {prefix + "maxUnavailable=1", prefix + "maxSurge=0"},
		`{"maxSurge":"10%","maxUnavailable":0}`: {prefix + "maxUnavailable=10%"},
		`{"maxSurge":3,"maxUnavailable":0}`:     {prefix + "maxUnavailable=0%", prefix + "maxSurge=3"},
	} {
		agent := toJSON(render(t, "--set", strings.Join(settings, ","))["DaemonSet/ambientd-agent"])
		if !strings.Contains(agent, want) || strings.Contains(agent, "containerPort") {
			t.Errorf("with %q, want %s and no port that a second agent would clash on, in\n%s", settings, want, agent)
		}
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for setting, name := range map[string]string{
		"preset=all":                "preset",
		"agent.dnsCaptur=false":     "dnsCaptur",
		"agent.cni.binDir=relative": "binDir",
		"control.replicas=0":        "replicas",
		"agent.updateStrategy.rollingUpdate.maxSurge=true": "maxSurge",
	} {
		if out, err := helmTemplate("--set", setting); err == nil || !strings.Contains(out, name) {
			t.Errorf("%s: %v; want an error that names %s, got:\n%.300s", setting, err, name, out)
		}
	}
}
