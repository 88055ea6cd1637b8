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

// OldConnections are some that predate a pod's enrolment, and so are plaintext and pass its proxy by.
type OldConnections struct {
	// The ends of one of them. The others differ only in the source's port.
	Source, Destination netip.AddrPort
	// Outbound says that the pod is the source.
	Outbound bool
	Count    int
}

// Judge is a [Handler] that the agent tells of each pod's old connections. This extends Istio's protocol.
type Judge interface {
	// JudgeOld returns why policy denies them, or nil if it does not or cannot tell yet.
	JudgeOld(uid string, old OldConnections) error
	// OldListed ends a list of calls to JudgeOld. Connections that it left out have closed.
	OldListed(uid string)
}

// question is a Judge request, and its answer once that is set. Server.mu guards it.
type question struct {
	request *zdspb.Request
	answer  *reply
}

// Denied gives the newest proxy the whole list of a pod's old connections, and returns those that policy denies.
// The error is [errors.ErrUnsupported] if that proxy is no [Judge], as ztunnel is not.
func (s *Server) Denied(ctx context.Context, uid string, all []OldConnections) (denied []OldConnections, err error) {
	for _, old := range all {
		judge := &zdspb.Judge{Uid: uid, Source: old.Source.String(), Destination: old.Destination.String(), Outbound: old.Outbound, Connections: uint32(max(old.Count, 1))}
		denies, err := s.ask(ctx, judge)
		if err != nil {
			return denied, err
		}
		if denies {
			denied = append(denied, old)
		}
	}
	_, err = s.ask(ctx, &zdspb.Judge{Uid: uid})
	return denied, err
}

func (s *Server) ask(ctx context.Context, judge *zdspb.Judge) (denied bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.served(judge.Uid, 0); err != nil {
		return false, err
	}
	p := s.newest()
	if !p.judges {
		return false, errors.ErrUnsupported
	}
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
	if request.GetSource() == "" {
		judge.OldListed(request.GetUid())
		return nil
	}
	source, sourceErr := netip.ParseAddrPort(request.GetSource())
	destination, destinationErr := netip.ParseAddrPort(request.GetDestination())
	if err := cmp.Or(sourceErr, destinationErr); err != nil {
		return err
	}
	old := OldConnections{source, destination, request.GetOutbound(), int(max(request.GetConnections(), 1))}
	if why := judge.JudgeOld(request.GetUid(), old); why != nil {
		return denialError{why}
	}
	return nil
}
