package ztunnelapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

// Judge is a [Handler] that the agent can ask about connections that do not pass through it. This extends Istio's protocol.
type Judge interface {
	// JudgePlaintext returns why policy denies a plaintext connection to a pod, or nil if it does not or cannot tell yet.
	JudgePlaintext(uid string, source, destination netip.AddrPort) error
}

// question is a Judge request, and its answer once that is set. Server.mu guards it.
type question struct {
	request *zdspb.Request
	answer  *reply
}

// Denies asks the newest proxy whether policy denies a plaintext connection to a pod that it serves.
// The error is [errors.ErrUnsupported] if that proxy is no [Judge], as ztunnel is not.
func (s *Server) Denies(ctx context.Context, uid string, source, destination netip.AddrPort) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.served(uid, 0); err != nil {
		return false, err
	}
	p := s.newest()
	if !p.judges {
		return false, errors.ErrUnsupported
	}
	judge := &zdspb.Judge{Uid: uid, Source: source.String(), Destination: destination.String()}
	q := &question{request: &zdspb.Request{Payload: &zdspb.Request_Judge{Judge: judge}}}
	p.questions = append(p.questions, q)
	p.wake.Raise()
	for q.answer == nil {
		if !slices.Contains(s.proxies, p) {
			return false, ErrNoProxy
		}
		if err := pace.Wait(ctx, &s.changed); err != nil {
			return false, fmt.Errorf("waiting for the proxy's verdict: %w", err)
		}
	}
	if !q.answer.denied && q.answer.refusal != "" {
		return false, fmt.Errorf("the proxy gave no verdict: %s", q.answer.refusal)
	}
	return q.answer.denied, nil
}

// denialError tells a Judge's verdict from a failure to get one.
type denialError struct{ error }

func (f *follower) judge(request *zdspb.Judge) error {
	judge, ok := f.config.Handler.(Judge)
	if !ok {
		return errors.ErrUnsupported
	}
	source, sourceErr := netip.ParseAddrPort(request.GetSource())
	destination, destinationErr := netip.ParseAddrPort(request.GetDestination())
	if err := cmp.Or(sourceErr, destinationErr); err != nil {
		return err
	}
	if why := judge.JudgePlaintext(request.GetUid(), source, destination); why != nil {
		return denialError{why}
	}
	return nil
}
