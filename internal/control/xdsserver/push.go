package xdsserver

import (
	"strconv"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"

	"github.com/ambientd/ambientd/internal/mesh/xds"
)

// chunkSize is how many resources one response holds for a client that understands xds.MoreSuffix.
// ztunnel must get its first push whole, since it turns ready after one response.
const chunkSize = 2000

// push sends to one proxy until its stream ends.
func (s *Server) push(st *stream) error {
	for {
		for _, r := range s.collect(st) {
			if err := st.grpc.SendMsg(r); err != nil {
				return err
			}
			s.metrics.responses.Inc()
			s.metrics.resources.Add(float64(len(r.resources) + len(r.rest.GetRemovedResources())))
		}
		select {
		case <-st.wake:
		case <-st.grpc.Context().Done():
			return nil
		}
	}
}

// collect returns the responses that bring a proxy up to date, and moves its place past them.
func (s *Server) collect(st *stream) []*response {
	s.mu.RLock()
	defer s.mu.RUnlock()
	st.mu.Lock()
	defer st.mu.Unlock()

	firstPolicies := !st.types[Authorization].answered
	policies := st.types[Authorization].advance(s.tables[Authorization])
	addresses := st.types[Address].advance(s.tables[Address])

	// A policy arrives before the workloads that name it, and goes after they have stopped.
	// Our proxy applies all that lies between the two responses for policies as one change.
	var out, last []*response
	if policies != nil {
		out = st.responses(Authorization, policies)
		if addresses != nil && (len(policies.removed) > 0 || st.proxy.Extended) && !firstPolicies {
			final := out[len(out)-1]
			last = []*response{{rest: final.rest}}
			final.rest = header(Authorization, policies.revision, xds.MoreSuffix)
		}
	}
	if addresses != nil {
		out = append(out, st.responses(Address, addresses)...)
	}
	out = append(out, last...)

	if st.proxy.Extended && st.sentGeneration != s.generation {
		st.sentGeneration = s.generation
		out = append(out, &response{rest: &discoveryv3.DeltaDiscoveryResponse{TypeUrl: xds.TrustType, Nonce: s.generation}})
	}
	return out
}

// advance returns what the subscriber lacks, or nil if it is owed no response.
func (sub *subscription) advance(t *table) *delta {
	var d *delta
	switch {
	case !sub.requested:
		return nil
	case !sub.answered:
		d = t.against(sub.held)
	case sub.sent < t.revision || len(sub.demanded) > 0:
		d = t.since(sub.sent)
	default:
		return nil
	}
	// An on-demand client is sent the whole mesh like any other, and needs only to hear each name back.
	for _, name := range sub.demanded {
		if r := t.get(name); r != nil {
			d.resources = append(d.resources, r.wire)
		} else {
			d.removed = append(d.removed, name)
		}
	}
	sub.answered, sub.sent, sub.held, sub.demanded = true, t.revision, nil, nil
	if sub.waiting.IsZero() {
		sub.waiting = time.Now()
	}
	return d
}

func (st *stream) responses(t Type, d *delta) []*response {
	var out []*response
	resources := d.resources
	for st.proxy.Extended && t == Address && len(resources) > chunkSize {
		out = append(out, &response{resources: resources[:chunkSize], rest: header(t, d.revision, xds.MoreSuffix)})
		resources = resources[chunkSize:]
	}
	final := &response{resources: resources, rest: header(t, d.revision, "")}
	final.rest.RemovedResources = d.removed
	return append(out, final)
}

func header(t Type, revision uint64, suffix string) *discoveryv3.DeltaDiscoveryResponse {
	version := strconv.FormatUint(revision, 10)
	return &discoveryv3.DeltaDiscoveryResponse{TypeUrl: t.URL(), SystemVersionInfo: version, Nonce: version + suffix}
}
