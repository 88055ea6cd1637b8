package doctor

import (
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/live"
)

const caNotice = 30 * 24 * time.Hour

func checkAccess(c *Check, f *Facts) {
	for _, err := range slices.Concat(f.Unread, failures(f.Agents), failures(f.Proxies), failures(f.Controls)) {
		c.fault("Run doctor again with the right to list it, and to use pods/exec and pods/portforward beside the mesh.", "checks are incomplete: %v", err)
	}
}

func failures[T any](answers []live.Answer[T]) (errs []error) {
	for _, answer := range answers {
		if answer.Err != nil {
			errs = append(errs, answer.Err)
		}
	}
	return errs
}

func checkParts(c *Check, f *Facts) {
	for _, err := range f.Manifests {
		c.fault("Correct the file. Its last good content applies meanwhile.", "%v", err)
	}
	all := slices.Concat(f.Parts.Agents, f.Parts.Proxies, f.Parts.Controls)
	if len(all) == 0 {
		c.warn(`Run "ambientctl install".`, "no mesh is installed")
	}
	for _, in := range all {
		switch {
		case in.Ready || in.Pod != nil && in.Pod.DeletionTimestamp != nil:
		case in.Pod == nil:
			c.fault(`Read its log, and run "ambientctl sandbox restart `+string(in.Part)+`".`, "%s is not ready", in)
		default:
			c.fault(`Run "kubectl describe" and "kubectl logs" on -n `+in.Namespace+" pod/"+in.Name+".", "%s is not ready%s", in, whyWaiting(in.Pod))
		}
	}
	for _, agent := range live.Serving(f.Parts.Agents) {
		if _, ok := live.OnNode(f.Parts.Proxies, agent.Node); !ok && !agent.Istio {
			c.fault("Give the agent and the proxy the same nodeSelector and tolerations.", "%s has an agent and no proxy", agent.Node)
		}
	}
}

func whyWaiting(pod *corev1.Pod) string {
	for _, container := range pod.Status.ContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil {
			return strings.TrimSpace(": " + waiting.Reason + " " + waiting.Message)
		}
	}
	return ""
}

func checkCertificates(c *Check, f *Facts) {
	const remedy = "Check that control is ready and that the proxy can reach it. The proxy's log says why it cannot renew."
	for _, control := range f.Controls {
		for _, sample := range control.Value.Select("ambientd_ca_seconds_left") {
			if left := time.Duration(sample.Value) * time.Second; left <= 0 {
				c.fault("Replace the CA: see docs/certificates.md.", "the CA of %s has expired", control.Instance)
			} else if left < caNotice {
				c.warn("Rotate the CA: see docs/certificates.md.", "the CA of %s expires in %s", control.Instance, left)
			}
		}
	}
	for _, proxy := range f.Proxies {
		if proxy.Err != nil {
			continue
		}
		for _, cert := range proxy.Value.Certificates {
			if len(cert.Chain) == 0 {
				c.fault(remedy, "%s has no certificate for %s (%s)", proxy.Instance, cert.Identity, cert.State)
				continue
			}
			leaf := cert.Chain[0]
			if left := leaf.NotAfter.Sub(f.Now); left <= 0 {
				c.fault(remedy, "%s holds an expired certificate for %s", proxy.Instance, cert.Identity)
			} else if left < leaf.NotAfter.Sub(leaf.NotBefore)/4 {
				c.warn(remedy, "%s has not renewed %s, which expires in %s", proxy.Instance, cert.Identity, left.Round(time.Second))
			}
		}
	}
}

func checkVersions(c *Check, f *Facts) {
	versions := map[string]live.Instance{}
	for _, agent := range f.Agents {
		if agent.Err == nil {
			versions[agent.Value.Version] = agent.Instance
		}
	}
	for _, proxy := range f.Proxies {
		if proxy.Err == nil && proxy.Value.Version.Product == "ambientd" {
			versions[strings.TrimPrefix(proxy.Value.Version.Version, "ambientd-")] = proxy.Instance
		}
	}
	var examples []string
	for _, v := range slices.Sorted(maps.Keys(versions)) {
		examples = append(examples, versions[v].String()+" runs "+v)
	}
	if _, same := versions[f.Version]; len(versions) > 1 {
		c.warn(`Let the rollout finish, or run "ambientctl upgrade".`, "versions differ: %s", strings.Join(examples, ", "))
	} else if len(versions) == 1 && !same {
		c.warn(`Use the mesh's version of ambientctl, or run "ambientctl upgrade".`, "ambientctl is %s, and %s", f.Version, examples[0])
	}
}
