package podcapture

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestProbePortsAreThoseThatTheKubeletDials(t *testing.T) {
	var pod corev1.Pod
	expect.NoError(t, yaml.UnmarshalStrict([]byte(`
spec:
  initContainers:
  - {name: sidecar, startupProbe: {grpc: {port: 1}}}
  containers:
  - name: app
    ports: [{name: health, containerPort: 2}, {name: data, containerPort: 5432}, {containerPort: 5433}]
    livenessProbe: {httpGet: {port: health}}
    readinessProbe: {tcpSocket: {port: 3}}
    lifecycle: {postStart: {httpGet: {port: 4}}, preStop: {httpGet: {port: "5"}}}
  - name: other
    startupProbe: {exec: {command: ["true"]}}
    livenessProbe: {tcpSocket: {port: data}}
    readinessProbe: {tcpSocket: {port: 3}}
`), &pod))
	expect.Equal(t, "the ports", fmt.Sprint(ProbePorts(&pod)), "[1 2 3 4 5]")
}
