package manifests

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"

	"github.com/ambientd/ambientd/internal/kube/resource"
)

const (
	podYAML    = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\n  namespace: shop\nspec:\n  nodeName: n1\n"
	podJSON    = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "namespace": "shop"}, "spec": {"nodeName": "n1"}}`
	policyYAML = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata:\n  name: p\nspec:\n"
)

func utf16LE(text string) string {
	out := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(text)) {
		out = append(out, byte(unit), byte(unit>>8))
	}
	return string(out)
}

var formsOfOnePod = map[string]string{
	"plain":                 podYAML,
	"CRLF":                  strings.ReplaceAll(podYAML, "\n", "\r\n"),
	"byte-order mark":       "\ufeff" + podYAML,
	"UTF-16":                utf16LE(podYAML),
	"comments and blanks":   "# a pod\n---\n---\n# nothing\n---\n" + podYAML + "---\n...\n",
	"beside unknown kinds":  "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: d}\n---\napiVersion: serving.knative.dev/v1\nkind: Service\n---\napiVersion: networking.istio.io/v1\nkind: Gateway\n---\n" + podYAML,
	"JSON":                  podJSON,
	"JSON with tabs":        "\ufeff" + strings.ReplaceAll(podJSON, ", ", ",\n\t"),
	"JSON array":            "[" + podJSON + "]",
	"JSON values in a row":  `{"apiVersion": "x.io/v1", "kind": "Other"}` + "\n" + podJSON,
	"List":                  "apiVersion: v1\nkind: List\nitems:\n- " + podJSON,
	"typed list":            "apiVersion: v1\nkind: PodList\nitems:\n- {metadata: {name: web, namespace: shop}, spec: {nodeName: n1}}",
	"anchors":               "apiVersion: v1\nkind: Pod\nmetadata:\n  <<: &m {name: web}\n  namespace: shop\nspec: {nodeName: n1}",
	"as kubectl prints one": strings.Replace(podYAML, "spec:", "  creationTimestamp: null\n  resourceVersion: \"7\"\nstatus: {}\nspec:", 1),
}

func TestManifestsAreReadAsPeopleWriteThem(t *testing.T) {
	want, err := parseManifest("f", []byte(podYAML), nil)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range formsOfOnePod {
		t.Run(name, func(t *testing.T) {
			got, err := parseManifest("f", []byte(text), nil)
			if err != nil || len(got) != 1 {
				t.Fatalf("got %d objects and error %v", len(got), err)
			}
			if diff := cmp.Diff(string(want[0].json), string(got[0].json)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestBrokenManifestIsReportedWithItsLine(t *testing.T) {
	for name, c := range map[string]struct{ text, want string }{
		"tab":                  {podYAML + "\thostNetwork: true\n", "f.yaml:8: found a tab character"},
		"repeated key":         {podYAML + "  nodeName: n2\n", `f.yaml:8: mapping key "nodeName" already defined`},
		"misspelt field":       {podYAML + "  hostNetwrk: true\n", `f.yaml:8: Pod web: unknown field "spec.hostNetwrk"`},
		"number for text":      {strings.Replace(podYAML, "n1", "1", 1), "f.yaml:7: Pod web: spec.nodeName needs a value of type string, not number; put the value in quotes"},
		"bad address":          {podYAML + "status:\n  podIP: 10.0.0.256\n", `f.yaml:9: Pod web: invalid pod IP "10.0.0.256"`},
		"path for a name":      {strings.Replace(podYAML, "web", "../web", 1), `f.yaml:4: Pod: invalid name "../web"`},
		"no name":              {"apiVersion: v1\nkind: Pod\n", "f.yaml:1: Pod: metadata.name is missing"},
		"no kind":              {podYAML + "---\napiVersion: v1\n", "f.yaml:9: the object has no kind"},
		"plain text":           {"hello\n", "f.yaml:1: expected a Kubernetes object"},
		"defined twice":        {podYAML + "---\n" + podYAML, "f.yaml:9: Pod shop/web is already defined on line 1"},
		"cut JSON":             {podJSON[:50], "f.yaml:1: "},
		"misspelt rule":        {policyYAML + "  rules:\n  - form: []\n", `f.yaml:7: AuthorizationPolicy p: unknown field "form"`},
		"unknown action":       {policyYAML + "  action: deny\n", `f.yaml:6: AuthorizationPolicy p: invalid value for enum field action`},
		"lost indentation":     {policyYAML + "action: DENY\n", `f.yaml:6: AuthorizationPolicy p: unknown field "action"`},
		"misspelt policy kind": {strings.Replace(policyYAML, "Authorization", "Authorisation", 1), `security.istio.io/v1 has no kind "AuthorisationPolicy"`},
		"misspelt core kind":   {strings.Replace(podYAML, "Pod", "Pod.", 1), `f.yaml:1: v1 has no kind "Pod."`},
		"misspelt group":       {strings.Replace(policyYAML, "istio.io", "istio.oi", 1), "write kind: AuthorizationPolicy and apiVersion: security.istio.io/v1"},
		"policy in no group":   {strings.Replace(policyYAML, "security.istio.io/", "", 1), "write kind: AuthorizationPolicy and apiVersion: security.istio.io/v1"},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := parseManifest("f.yaml", []byte(c.text), nil); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got error %v, want one with %q", err, c.want)
			}
		})
	}
}

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
}

func TestLoadFillsInWhatTheAPIServerWould(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "sub/pod.YML", podYAML)
	write(t, dir, "svc.yaml", "apiVersion: v1\nkind: Service\nmetadata: {name: s, labels: {since: 2024-01-02}}\nspec: {ports: [{port: 80}]}\n")
	write(t, dir, "auth.yaml", "apiVersion: security.istio.io/v1beta1\nkind: PeerAuthentication\nmetadata: {name: a}\nspec: {portLevelMtls: {8080: {mode: STRICT}}}\n")
	for _, litter := range []string{".pod.yaml.swp", "pod.yaml~", "#pod.yaml#", ".#pod.yaml", "4913", "README.md", ".git/x.yaml"} {
		write(t, dir, litter, "\x00 not a manifest")
	}
	s, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	if pod := Objects(s, resource.Pods)[0]; pod.UID == "" || pod.Spec.ServiceAccountName != "default" {
		t.Errorf("pod has UID %q and account %q", pod.UID, pod.Spec.ServiceAccountName)
	}
	service := Objects(s, resource.Services)[0]
	if port := service.Spec.Ports[0]; port.Protocol != "TCP" || port.TargetPort.IntVal != 80 ||
		!strings.HasPrefix(service.Spec.ClusterIP, "10.96.") || service.Namespace != "default" || service.Labels["since"] != "2024-01-02" {
		t.Errorf("service: %v", service)
	}
	if _, ok := Objects(s, resource.PeerAuthentications)[0].Spec.GetPortLevelMtls()[8080]; !ok {
		t.Error("a port number as a key was lost")
	}
	if namespaces, nodes := Objects(s, resource.Namespaces), Objects(s, resource.Nodes); len(namespaces) != 2 || len(nodes) != 1 {
		t.Errorf("got %d namespaces and %d nodes, want those that are mentioned", len(namespaces), len(nodes))
	}
}

func TestLoadNamesEveryBrokenFile(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "a.yaml", podYAML)
	write(t, dir, "b.json", podJSON)
	write(t, dir, "c.yaml", "kind: [")
	_, err := Load(dir)
	for _, want := range []string{"b.json:1: Pod shop/web is already defined at ", "c.yaml:1: "} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want one with %q", err, want)
		}
	}
	if _, err := Load(filepath.Join(dir, "missing")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing directory gave %v", err)
	}
}

func FuzzParseManifest(f *testing.F) {
	for _, text := range formsOfOnePod {
		f.Add([]byte(text))
	}
	f.Add([]byte(policyYAML + "  rules: [{from: [{source: {principals: [a]}}]}]\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		documents, err := parseManifest("f", data, &applying{})
		if _, located := errors.AsType[*Error](err); err != nil && !located {
			t.Fatalf("error without a place: %v", err)
		}
		for _, doc := range documents {
			if _, err := decodeStored(doc.key, doc.json); err != nil {
				t.Fatalf("accepted an object that cannot be read back: %v", err)
			}
		}
	})
}
