package lab

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A Platform names the parts that nodes run in place of the default ones, joined
// by "+", as in "crio+flannel". The empty one is the machine's containerd with
// the bridge plugin.
type Platform string

// A part is another project's runtime, CNI or NetworkPolicy enforcer. The scripts set it up by its name.
type part struct {
	role     string   // the scripts' setting that takes its name
	variable string   // names the directory that holds its files
	files    []string // in that directory
	system   []string // programs that it needs from the machine's /usr
}

var parts = map[string]part{
	"containerd2":  {"RUNTIME", "CONTAINERD2_DIR", []string{"containerd", "containerd-shim-runc-v2", "ctr"}, nil},
	"crio":         {"RUNTIME", "CRIO_DIR", []string{"crio", "pinns"}, []string{"conmon", "skopeo"}},
	"flannel":      {"CNI", "FLANNEL_DIR", []string{"flanneld", "flannel"}, nil},
	"calico":       {"CNI", "CALICO_DIR", []string{"calico-node", "calico", "crds"}, []string{"ipset"}},
	"kube-router":  {"POLICY", "KUBE_ROUTER_DIR", []string{"kube-router"}, []string{"ipset"}},
	"multus-thick": {"MULTUS", "MULTUS_DIR", []string{"multus-daemon", "multus-shim"}, nil},
	"multus-thin":  {"MULTUS", "MULTUS_DIR", []string{"thin_entrypoint", "multus"}, nil},
}

func (p Platform) names() []string {
	return strings.FieldsFunc(string(p), func(r rune) bool { return r == '+' })
}

// Peer returns the value of a variable that locates another project's program,
// such as ISTIOD_BIN, and skips the test if it is unset.
func Peer(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Skipf("%s is not set", variable)
	}
	return value
}

// SkipIfAbsent skips the test unless the variables that locate the parts are set.
func (p Platform) SkipIfAbsent(t testing.TB) {
	t.Helper()
	for _, name := range p.names() {
		if part, known := parts[name]; known {
			Peer(t, part.variable)
		}
	}
}

// programs returns what the machine must have for the platform.
func (p Platform) programs() ([]string, error) {
	var programs []string
	chosen := map[string]string{}
	for _, name := range p.names() {
		part, known := parts[name]
		dir := os.Getenv(part.variable)
		switch {
		case !known:
			return nil, fmt.Errorf("the platform has the unknown part %q; see e2e/README.md", name)
		case chosen[part.role] != "":
			return nil, fmt.Errorf("a node cannot run both %s and %s", chosen[part.role], name)
		case !filepath.IsAbs(dir):
			return nil, fmt.Errorf("%s needs %s, the absolute path of a directory with %s", name, part.variable, strings.Join(part.files, ", "))
		}
		chosen[part.role] = name
		for _, file := range part.files {
			programs = append(programs, filepath.Join(dir, file))
		}
		programs = append(programs, part.system...)
	}
	if chosen["MULTUS"] != "" && chosen["CNI"] == "" {
		// On DEL, Multus 4.3 leaves out the address ranges that the bridge plugin needs.
		return nil, fmt.Errorf("%s needs another network than the default one, as in flannel+%[1]s", chosen["MULTUS"])
	}
	return programs, nil
}

// settings returns the shell assignments that choose the parts and put their programs first.
func (p Platform) settings() string {
	settings := "RUNTIME=containerd CNI=bridge MULTUS= POLICY=\n"
	for _, name := range p.names() {
		part := parts[name]
		settings += fmt.Sprintf("%s=%s PATH=%s:$PATH\n", part.role, name, quote(os.Getenv(part.variable)))
	}
	return settings
}

// Multus reads this kind, and its thick form does not start without it.
const attachmentDefinition = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: network-attachment-definitions.k8s.cni.cncf.io}
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names: {kind: NetworkAttachmentDefinition, plural: network-attachment-definitions}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
`

// defineKinds creates the kinds that the platform's daemons need at their start.
func (c *Cluster) defineKinds(ctx context.Context, p Platform) error {
	for _, name := range p.names() {
		var err error
		switch name {
		case "calico":
			_, err = c.Kubectl(ctx, "create", "--validate=false", "-f", filepath.Join(os.Getenv(parts[name].variable), "crds"))
		case "multus-thick", "multus-thin":
			err = c.Apply(ctx, attachmentDefinition)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
