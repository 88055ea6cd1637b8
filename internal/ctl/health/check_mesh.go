package health

import (
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

const caNotice = 30 * 24 * time.Hour

func checkAccess(c *Check, f *Facts) {
	for _, err := range slices.Concat(f.Unread, failures(f.Agents), failures(f.Proxies), failures(f.Controls)) {
		c.fault("Run doctor again with the right to list it, and to use pods/exec and pods/portforward beside the mesh.", "checks are incomplete: %v", err)
	}
}

func failures[T any](answers []live.Answer[T]) (errs []error) {
	for _, answer := range answers {
		if answer.Silent() {
			errs = append(errs, answer.Err)
		}
	}
	return errs
}

// checkParts looks at every instance, also one that has yet to take over from another.
func checkParts(c *Check, f *Facts) {
	for _, in := range f.Parts.All() {
		if in.Istio {
			c.saw("Istio's %s", in.Part)
		} else {
			c.saw("ambientd's %s", in.Part)
		}
		if terminating := in.Pod != nil && in.Pod.DeletionTimestamp != nil; !in.Ready && !terminating {
			c.fault(logsOf(in), "%s is not ready%s", in, live.WhyWaiting(in.Pod))
		}
	}
	for _, node := range f.report.Nodes {
		// istio-cni may be there for sidecars alone.
		if node.Proxy == nil && !node.Agent.Istio {
			c.fault(sameNodes, "%s has an agent and no proxy", node.Name)
		}
	}
	f.passOn(c.fault, ManifestBroken)
	f.passOn(c.warn, NotInstalled)
}

// checkMesh passes on the findings of status that no other check makes.
func checkMesh(c *Check, f *Facts) {
	f.passOn(c.fault, RulesMissing, RulesDiffer, PortTaken, ConfigRefused)
	if len(f.Parts.Agents) > 0 { // Labels may precede an install.
		f.passOn(c.fault, NoAgent)
	}
	if len(f.Parts.Controls) == 0 {
		f.passOn(c.fault, ControlDown)
	}
	// A rollout or a starting pod also causes these.
	f.passOn(c.warn, NotEnrolled, StillCaptured, NotServed, ProxyDisconnected, ProxyWithoutAgent, ControlElsewhere)
}

func (f *Facts) passOn(advise func(remedy, layout string, args ...any), codes ...Code) {
	for _, found := range f.report.Findings {
		if slices.Contains(codes, found.Code) {
			advise(found.Remedy, "%s: %s", found.Subject, found.Cause)
		}
	}
}

func checkCertificates(c *Check, f *Facts) {
	if f.RootLost {
		c.fault("Restore it, or start afresh: see docs/certificates.md#if-the-roots-secret-is-deleted.", "control's root is lost, and the mesh still trusts it")
	}
	var caLeft []time.Duration
	for _, control := range f.Controls {
		for _, sample := range control.Value.Select("ambientd_ca_seconds_left") {
			caLeft = append(caLeft, time.Duration(sample.Value)*time.Second)
		}
	}
	for _, proxy := range f.Proxies {
		for _, cert := range proxy.Value.Certificates {
			checkLeaf(c, f.Now, proxy.Instance, cert)
			// istiod is not asked, but its CA shows in what it signs. Of several roots, the older are on their way out.
			if len(cert.RootCerts) > 0 && len(f.Controls) == 0 {
				newest := slices.MaxFunc(cert.RootCerts, func(a, b dump.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
				for _, signer := range slices.Concat(cert.CertChain[min(1, len(cert.CertChain)):], []dump.Certificate{newest}) {
					caLeft = append(caLeft, signer.NotAfter.Sub(f.Now))
				}
			}
		}
	}
	if len(caLeft) == 0 {
		c.saw("no CA to check")
		return
	}
	switch left := slices.Min(caLeft); {
	case left <= 0:
		c.fault("Replace the CA: see docs/certificates.md.", "the CA has expired, or could not be loaded")
	case left < caNotice:
		c.warn("Rotate the CA: see docs/certificates.md.", "the CA expires in %s", duration.HumanDuration(left))
	default:
		c.saw("the CA expires in %s", duration.HumanDuration(left))
	}
}

func checkLeaf(c *Check, now time.Time, proxy live.Instance, cert dump.Identity) {
	const remedy = "Check that control is ready and that the proxy can reach it. The proxy's log says why it cannot renew."
	if len(cert.CertChain) == 0 {
		report := c.fault
		if cert.State == dump.Initializing {
			report = c.warn
		}
		report(remedy, "%s has no certificate for %s (%s)", proxy, cert.Identity, cert.State)
		return
	}
	leaf := cert.CertChain[0]
	if left := leaf.NotAfter.Sub(now); left <= 0 {
		c.fault(remedy, "%s holds an expired certificate for %s", proxy, cert.Identity)
	} else if left < leaf.NotAfter.Sub(leaf.NotBefore)/4 {
		c.warn(remedy, "%s has not renewed %s, which expires in %s", proxy, cert.Identity, duration.HumanDuration(left))
	}
}

func checkVersions(c *Check, f *Facts) {
	const finish = `Let the rollout finish, or run "ambientctl upgrade".`
	versions := map[string]live.Instance{}
	for _, agent := range f.Agents {
		if agent.Err == nil {
			versions[agent.Value.Version] = agent.Instance
		}
	}
	for _, proxy := range f.Proxies {
		if proxy.Value.Version.Product == dump.Product {
			versions[strings.TrimPrefix(proxy.Value.Version.Version, "ambientd-")] = proxy.Instance
		}
	}
	var examples []string
	for _, v := range slices.Sorted(maps.Keys(versions)) {
		examples = append(examples, versions[v].String()+" runs "+v)
	}
	_, same := versions[f.Version]
	switch images := imagesOf(f.Parts); {
	case len(versions) > 1:
		c.warn(finish, "versions differ: %s", strings.Join(examples, ", "))
	case len(images) > 1: // Control reports no version.
		c.warn(finish, "the parts run different images: %s", strings.Join(images, ", "))
	case len(versions) == 1 && !same:
		c.warn(`Use the mesh's version of ambientctl, or run "ambientctl upgrade".`, "ambientctl is %s, and %s", f.Version, examples[0])
	case same:
		c.saw("%s", f.Version)
	}
	if slices.ContainsFunc(f.Parts.All(), func(in live.Instance) bool { return in.Istio }) {
		c.saw("those of Istio's parts are not compared")
	}
}

func imagesOf(parts live.Parts) (images []string) {
	for _, in := range parts.All() {
		if in.Pod != nil && !in.Istio {
			images = appendNew(images, in.Pod.Spec.Containers[0].Image)
		}
	}
	return images
}
