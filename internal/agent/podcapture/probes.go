package podcapture

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// ProbePorts returns the ports on which the kubelet dials a pod, for its probes and hooks. They cannot change.
func ProbePorts(pod *corev1.Pod) (ports []uint16) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, port := range dialledPorts(&c) {
			// The kubelet takes a name before a number, and only the container's own.
			number := port.IntValue()
			named := slices.IndexFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.Name != "" && p.Name == port.StrVal })
			if named >= 0 {
				number = int(c.Ports[named].ContainerPort)
			}
			if number > 0 && number <= 0xffff {
				ports = append(ports, uint16(number))
			}
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

func dialledPorts(c *corev1.Container) (ports []intstr.IntOrString) {
	for _, probe := range []*corev1.Probe{c.StartupProbe, c.LivenessProbe, c.ReadinessProbe} {
		switch {
		case probe == nil:
		case probe.HTTPGet != nil:
			ports = append(ports, probe.HTTPGet.Port)
		case probe.TCPSocket != nil:
			ports = append(ports, probe.TCPSocket.Port)
		case probe.GRPC != nil:
			ports = append(ports, intstr.FromInt32(probe.GRPC.Port))
		}
	}
	if c.Lifecycle == nil {
		return ports
	}
	for _, hook := range []*corev1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
		if hook != nil && hook.HTTPGet != nil {
			ports = append(ports, hook.HTTPGet.Port)
		}
	}
	return ports
}
