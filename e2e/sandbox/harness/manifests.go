package harness

import (
	"fmt"
	"strings"
)

// Ambient is the label that enrols a pod, in the form that [Pod] takes.
const Ambient = "istio.io/dataplane-mode=ambient"

// Namespace returns a YAML document. Documents can be joined with +.
func Namespace(name string, ambient bool) string {
	labels := ""
	if ambient {
		labels = flowMap([]string{Ambient})
	}
	return fmt.Sprintf("---\napiVersion: v1\nkind: Namespace\nmetadata: {name: %q, labels: {%s}}\n", name, labels)
}

// Pod returns the YAML document of the pod NAMESPACE/NAME, with the service
// account NAME, the label app=NAME and any further labels, given as KEY=VALUE.
// The document ends at its top level, so a status can be appended.
func Pod(name, node string, labels ...string) string {
	namespace, name, _ := strings.Cut(name, "/")
	if !strings.Contains(" "+strings.Join(labels, " "), " app=") {
		labels = append([]string{"app=" + name}, labels...)
	}
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {namespace: %q, name: %q, labels: {%s}}
spec:
  nodeName: %q
  serviceAccountName: %[2]q
  containers: [{name: app, image: none}]
`, namespace, name, flowMap(labels), node)
}

// Service returns the YAML document of the Service NAMESPACE/NAME, which selects
// the pods labelled app=NAME.
func Service(name, clusterIP string, port, targetPort int) string {
	namespace, name, _ := strings.Cut(name, "/")
	return fmt.Sprintf(`---
apiVersion: v1
kind: Service
metadata: {namespace: %q, name: %q}
spec:
  clusterIP: %q
  selector: {app: %[2]q}
  ports: [{name: tcp, port: %[4]d, targetPort: %[5]d}]
`, namespace, name, clusterIP, port, targetPort)
}

func flowMap(pairs []string) string {
	entries := make([]string, len(pairs))
	for i, pair := range pairs {
		key, value, _ := strings.Cut(pair, "=")
		entries[i] = fmt.Sprintf("%q: %q", key, value)
	}
	return strings.Join(entries, ", ")
}
