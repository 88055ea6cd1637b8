package live

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// portRecorder answers every page with an empty object.
type portRecorder struct {
	Access
	port int
}

func (r *portRecorder) Get(_ context.Context, _ Instance, port int, _ string) ([]byte, error) {
	r.port = port
	return []byte("{}"), nil
}

func TestAPartIsAskedOnThePortThatItsPodGives(t *testing.T) {
	declares := func(name string, port int32) corev1.Container {
		return corev1.Container{Ports: []corev1.ContainerPort{{Name: "other", ContainerPort: 1}, {Name: name, ContainerPort: port}}}
	}
	probed := corev1.Container{ReadinessProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromInt(16024)}}}}
	configured := declares("ztunnel-stats", 15020)
	configured.Env = []corev1.EnvVar{{Name: "PROXY_CONFIG", Value: "proxyAdminPort: 16000\nstatsPort: 16020\nconcurrency: 2"}}
	for name, c := range map[string]struct {
		in             Instance
		container      corev1.Container
		metrics, admin int
	}{
		"agent.port":              {Instance{Part: Agent}, declares("http", 16024), 16024, 0},
		"agent.port, undeclared":  {Instance{Part: Agent}, probed, 16024, 0},
		"an agent that is silent": {Instance{Part: Agent}, corev1.Container{}, 15024, 0},
		"istio-cni":               {Instance{Part: Agent, Istio: true}, corev1.Container{}, 15014, 0},
		"istio-cni, moved":        {Instance{Part: Agent, Istio: true}, declares("metrics", 16014), 16014, 0},
		"control":                 {Instance{Part: Control}, declares("http", 16014), 16014, 0},
		"a proxy":                 {Instance{Part: Proxy}, declares("ztunnel-stats", 15020), 15020, 15000},
		"proxy.env":               {Instance{Part: Proxy}, configured, 16020, 16000},
	} {
		t.Run(name, func(t *testing.T) {
			recorder := new(portRecorder)
			m := &Mesh{Access: recorder}
			c.in.Running, c.in.Pod = true, &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{c.container}}}
			_, err := m.MetricsPage(t.Context(), c.in)
			expect.NoError(t, err)
			expect.Equal(t, "the metrics port", recorder.port, c.metrics)
			if c.admin != 0 {
				_, err = m.ConfigDump(t.Context(), c.in)
				expect.NoError(t, err)
				expect.Equal(t, "the admin port", recorder.port, c.admin)
			}
		})
	}
}
