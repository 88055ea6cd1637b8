package telemetry

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"net/netip"
	"strings"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// The headers of an HBONE request. They feed telemetry only.
const (
	BaggageHeader     = "baggage"
	ForwardedHeader   = "forwarded"
	TraceparentHeader = "traceparent"
	// NetworkHeader names the client's network in the inner request of double HBONE.
	NetworkHeader = "x-forwarded-network"
)

const (
	// maxToken is the longest DNS name, and so the longest Kubernetes name.
	maxToken = 253
	// maxBaggage is the W3C's limit. A longer header is ignored.
	maxBaggage = 8192
)

// isToken reports whether s can stand unquoted in a header or a log line.
func isToken(s string) bool {
	for i := range len(s) {
		if c := s[i]; !plainByte[c] || c == ' ' || c == ',' || c == ';' || c == '=' {
			return false
		}
	}
	return s != "" && len(s) <= maxToken
}

// Baggage describes a workload to its peer. ztunnel decodes no escapes, so a
// value that would need them is left out.
func Baggage(w *mesh.Workload) string {
	kind := "k8s.pod.name"
	switch w.Type {
	case workload.WorkloadType_DEPLOYMENT:
		kind = "k8s.deployment.name"
	case workload.WorkloadType_CRONJOB:
		kind = "k8s.cronjob.name"
	case workload.WorkloadType_JOB:
		kind = "k8s.job.name"
	}
	b := make([]byte, 0, 512)
	for _, member := range [...]struct{ key, value string }{
		{"k8s.cluster.name", w.Cluster}, {"k8s.namespace.name", w.Namespace}, {kind, w.WorkloadName},
		{"service.name", w.CanonicalName}, {"service.version", w.CanonicalRevision},
		{"cloud.region", w.Region}, {"cloud.availability_zone", w.Zone},
	} {
		if isToken(member.value) {
			b = append(append(append(append(b, member.key...), '='), member.value...), ',')
		}
	}
	return string(b[:max(len(b)-1, 0)])
}

// ParseBaggage reads what a peer says about itself, and skips what it cannot
// use. Join repeated headers with commas.
func ParseBaggage(header string) (p Peer) {
	if len(header) > maxBaggage {
		return p
	}
	for member := range strings.SplitSeq(header, ",") {
		member, _, _ = strings.Cut(member, ";")
		key, value, _ := strings.Cut(member, "=")
		value = strings.TrimSpace(value)
		if !isToken(value) {
			continue
		}
		switch strings.TrimSpace(key) {
		case "k8s.cluster.name":
			p.Cluster = value
		case "k8s.namespace.name":
			p.Namespace = value
		case "k8s.deployment.name", "k8s.cronjob.name", "k8s.pod.name", "k8s.job.name":
			p.Workload = value
		case "service.name":
			p.App = value
		case "service.version":
			p.Version = value
		case "cloud.region":
			p.Region = value
		case "cloud.availability_zone":
			p.Zone = value
		}
	}
	return p
}

// Forwarded names the client, and the service that it addressed if there is one.
func Forwarded(client netip.AddrPort, service *mesh.Service) string {
	b := append(make([]byte, 0, 160), `for="`...)
	b = append(netip.AddrPortFrom(client.Addr().Unmap().WithZone(""), client.Port()).AppendTo(b), '"')
	if service != nil && isToken(service.Hostname) {
		b = append(append(b, ";host="...), service.Hostname...)
	}
	return string(b)
}

// ForwardedHost returns the host in a forwarded header's first element, or "".
func ForwardedHost(header string) string {
	element, _, _ := strings.Cut(header, ",")
	for pair := range strings.SplitSeq(element, ";") {
		key, value, _ := strings.Cut(strings.TrimSpace(pair), "=")
		value = strings.Trim(value, `"`)
		if strings.EqualFold(key, "host") && isToken(value) {
			return value
		}
	}
	return ""
}

// Traceparent returns a new W3C trace context that is not sampled.
func Traceparent() string {
	var ids [24]byte
	for i := 0; i < len(ids); i += 8 {
		binary.BigEndian.PutUint64(ids[i:], rand.Uint64())
	}
	b := hex.AppendEncode(append(make([]byte, 0, 55), "00-"...), ids[:16])
	return string(append(hex.AppendEncode(append(b, '-'), ids[16:]), "-00"...))
}
