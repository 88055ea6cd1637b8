package ambient

import (
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/netns/redirect"
)

// captureConfig lays a pod's annotations over the agent's settings, and describes those that it cannot read.
func captureConfig(args *AmbientArgs, annotations map[string]string) (redirect.Config, []string) {
	return podcapture.Config(redirect.Config{IPv6: args.IPv6, DNS: args.DNSCapture, ProbeIPv4: args.ProbeIPv4, ProbeIPv6: args.ProbeIPv6}, annotations)
}
