package xdsclient

import (
	"context"
	"fmt"
	"iter"
	"strings"
	"sync"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
)

// maxRefusals is how many refused resources a NACK names.
const maxRefusals = 20

// session is one stream.
type session struct {
	*Client
	sendMu sync.Mutex
	stream grpc.ClientStream

	answered bool
	synced   bool // the server has accepted the list of held addresses
	// unlisted holds, by type, the names that did not fit in the resume request. The server takes them
	// for new and sends them again, so those that its first push leaves out were deleted meanwhile.
	unlisted map[string]map[string]struct{}
}

func (s *session) run(ctx context.Context) error {
	conn, err := s.Conn.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	var adopting sync.WaitGroup
	defer adopting.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s.stream, err = discoveryv3.NewAggregatedDiscoveryServiceClient(conn).DeltaAggregatedResources(ctx, grpc.ForceCodecV2(codec{encoding.GetCodecV2(grpcproto.Name)}))
	if err != nil {
		return err
	}
	s.unlisted = map[string]map[string]struct{}{}
	s.subscribe(xds.AuthorizationType, s.store.Snapshot().PolicyVersions())
	s.subscribe(xds.AddressType, s.store.Snapshot().AddressVersions())

	stopAdopting := func() {}
	for {
		var raw rawResponse
		if err := s.stream.RecvMsg(&raw); err != nil {
			return err
		}
		if !s.answered {
			s.answered = true
			s.connected.Store(true)
			s.Log.Info("connected to the xDS server", "address", s.Conn.Address)
		}
		responses, err := s.apply(&raw)
		for _, resp := range responses {
			if resp.GetTypeUrl() == xds.TrustType {
				stopAdopting()
				stopAdopting = s.adopt(ctx, &adopting, resp.GetNonce())
			} else {
				s.answer(resp)
			}
		}
		if err != nil {
			return err
		}
	}
}

// send ignores errors: a failed send ends the stream, and RecvMsg then has the reason.
func (s *session) send(req *discoveryv3.DeltaDiscoveryRequest) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	_ = s.stream.SendMsg(req)
}

func (s *session) subscribe(typeURL string, held iter.Seq2[string, string]) {
	const entryOverhead = 9 // three tags and three lengths
	listed, unlisted := map[string]string{}, map[string]struct{}{}
	left := s.budget
	for name, version := range held {
		left -= len(name) + len(version) + entryOverhead
		if left >= 0 {
			listed[name] = version
		} else {
			unlisted[name] = struct{}{}
		}
	}
	s.unlisted[typeURL] = unlisted
	s.send(&discoveryv3.DeltaDiscoveryRequest{Node: s.node, TypeUrl: typeURL, InitialResourceVersions: listed})
}

// adopt acknowledges a generation of the CA once the certificates have reached it.
func (s *session) adopt(ctx context.Context, wg *sync.WaitGroup, generation string) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	wg.Go(func() {
		if s.Trust == nil || s.Trust.Adopt(ctx, s.Conn.Address, generation) == nil {
			s.send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: xds.TrustType, ResponseNonce: generation})
		}
	})
	return cancel
}

// applied is a response that the store has taken, but for the resources that it has refused.
type applied struct {
	*discoveryv3.DeltaDiscoveryResponse
	size     int
	refusals []string
	refused  int
}

// apply makes one response one change of the store. If it has policies and is continued, the change lasts until their
// end. A namespace's default denial then never takes effect before the workloads name the policies that admit their clients.
//
// The parts of the first addresses are one change too. Nothing is served until their end, and each change would copy most of the indexes.
func (s *session) apply(raw *rawResponse) (responses []applied, err error) {
	held := s.store.Snapshot()
	s.store.Update(func(tx *mesh.Tx) {
		for continued := false; err == nil; err = s.stream.RecvMsg(raw) {
			var resp applied
			if resp, err = s.applyOne(tx, held, raw); err != nil {
				return
			}
			earlyPart := resp.GetTypeUrl() == xds.AddressType && s.missing[xds.AddressType] && !complete(resp.DeltaDiscoveryResponse)
			if earlyPart && !continued {
				s.answer(resp)
				continue
			}
			responses = append(responses, resp)
			if resp.GetTypeUrl() == xds.AuthorizationType {
				continued = !complete(resp.DeltaDiscoveryResponse)
			}
			if !continued {
				return
			}
		}
	})
	return responses, err
}

func (s *session) applyOne(tx *mesh.Tx, held *mesh.Snapshot, raw *rawResponse) (resp applied, err error) {
	resp.size = raw.data.Len()
	resp.DeltaDiscoveryResponse, err = raw.decode(func(r *discoveryv3.Resource, err error) {
		if err == nil {
			delete(s.unlisted[r.GetResource().GetTypeUrl()], r.GetName())
			err = put(tx, held, r)
		}
		if err != nil {
			resp.refused++
			if resp.refused <= maxRefusals {
				resp.refusals = append(resp.refusals, fmt.Sprintf("%.300s: %.300v", r.GetName(), err))
			}
		}
	})
	if err != nil {
		return resp, fmt.Errorf("malformed response: %w", err)
	}
	s.remove(tx, resp.DeltaDiscoveryResponse)
	return resp, nil
}

// answer acknowledges a response, or says what was refused.
func (s *session) answer(resp applied) {
	typeURL, size, refused, refusals := resp.GetTypeUrl(), resp.size, resp.refused, resp.refusals
	if typeURL != xds.AddressType && typeURL != xds.AuthorizationType {
		return
	}
	s.messages.WithLabelValues(typeURL).Inc()
	s.bytes.WithLabelValues(typeURL).Add(float64(size))

	answer := &discoveryv3.DeltaDiscoveryRequest{TypeUrl: typeURL, ResponseNonce: resp.GetNonce()}
	if refused > 0 {
		if refused > maxRefusals {
			refusals = append(refusals, fmt.Sprintf("and %d more", refused-maxRefusals))
		}
		reason := strings.ToValidUTF8(strings.Join(refusals, "; "), "?")
		answer.ErrorDetail = status.New(codes.InvalidArgument, reason).Proto()
		s.Log.Warn("refused resources and applied the rest", "type", typeURL, "reason", reason)
	}
	s.send(answer)

	s.synced = s.synced || typeURL == xds.AddressType
	// One bad workload must not keep a node out of service. A policy that is missing could let traffic in.
	if complete(resp.DeltaDiscoveryResponse) && (refused == 0 || typeURL == xds.AddressType) {
		delete(s.missing, typeURL)
		if len(s.missing) == 0 {
			s.markReady()
		}
	}
}

// complete tells a whole push, or its last part, from an earlier part.
// istiod's nonces are free text, so the suffix counts only in the form that control gives it.
func complete(resp *discoveryv3.DeltaDiscoveryResponse) bool {
	return resp.GetNonce() != resp.GetSystemVersionInfo()+xds.MoreSuffix
}

func put(tx *mesh.Tx, held *mesh.Snapshot, r *discoveryv3.Resource) error {
	switch typeURL := r.GetResource().GetTypeUrl(); typeURL {
	case xds.AddressType:
		if held.HasAddress(r.GetName(), r.GetVersion()) {
			return nil
		}
		return tx.PutEncodedAddress(r.GetVersion(), r.GetResource().GetValue())
	case xds.AuthorizationType:
		var m security.Authorization
		if err := proto.Unmarshal(r.GetResource().GetValue(), &m); err != nil {
			return err
		}
		return tx.PutPolicy(r.GetVersion(), &m)
	default:
		return fmt.Errorf("unknown type %q", typeURL)
	}
}

func (s *session) remove(tx *mesh.Tx, resp *discoveryv3.DeltaDiscoveryResponse) {
	var remove func(name string)
	switch resp.GetTypeUrl() {
	case xds.AddressType:
		remove = tx.RemoveAddress
	case xds.AuthorizationType:
		remove = tx.RemovePolicy
	default:
		return
	}
	for _, name := range resp.GetRemovedResources() {
		remove(name)
	}
	if complete(resp) {
		for name := range s.unlisted[resp.GetTypeUrl()] {
			remove(name)
		}
		delete(s.unlisted, resp.GetTypeUrl())
	}
}
