package ztunnelapi

import (
	"maps"
	"os"
	"slices"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

// proxy is what the server knows of one connected proxy. Its queues hold UIDs,
// not requests: what to send is decided from the table at the last moment, so a
// pod that has died in the queue is never sent. Server.mu guards every field.
type proxy struct {
	wake pace.Signal

	// held has an entry from when a pod is first sent until its deletion is
	// acknowledged.
	held map[string]answer

	snapshot      []string // to look at before the snapshot ends
	snapshotEnded bool     // its end was sent
	synced        bool     // and acknowledged

	queue      []string // to look at after the snapshot
	queued     map[string]bool
	catchingUp bool // became the newest, and the queue has not been empty since

	judges    bool
	questions []*question // to ask while the queue is empty
}

// answer is a proxy's last reply to an add. pod is nil if there has been none.
type answer struct {
	pod     *pod
	refusal string // empty if it accepted the pod
}

// step is the next thing to send to a proxy.
type step struct {
	request  *zdspb.Request
	uid      string
	pod      *pod     // set for an add
	netns    *os.File // the step's own duplicate, for an add
	question *question
}

func (p *proxy) holds(uid string) bool {
	_, ok := p.held[uid]
	return ok
}

// review has the proxy's connection compare one pod with the table.
func (p *proxy) review(uid string) {
	if !p.queued[uid] {
		p.queued[uid] = true
		p.queue = append(p.queue, uid)
	}
	p.wake.Raise()
}

// amendSnapshot has one pod compared with the table before the snapshot ends.
func (p *proxy) amendSnapshot(uid string) {
	if !p.snapshotEnded {
		p.snapshot = append(p.snapshot, uid)
	}
}

// join makes a new proxy the newest.
func (s *Server) join(judges bool) *proxy {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &proxy{
		wake:     pace.NewSignal(),
		held:     map[string]answer{},
		snapshot: slices.Sorted(maps.Keys(s.pods)),
		queued:   map[string]bool{},
		judges:   judges,
	}
	s.proxies = append(s.proxies, p)
	s.changed.Broadcast()
	return p
}

// leave removes a proxy. If it was the newest, the next newest takes over its pods.
func (s *Server) leave(p *proxy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasNewest := s.newest() == p
	s.proxies = slices.DeleteFunc(s.proxies, func(other *proxy) bool { return other == p })
	if wasNewest && len(s.proxies) > 0 {
		survivor := s.newest()
		survivor.catchingUp = true
		for uid := range s.pods {
			survivor.review(uid)
		}
		survivor.wake.Raise()
	}
	s.changed.Broadcast()
}

// next returns what to send to p, or nil if it is in step. caughtUp is true the
// first time that a survivor is in step.
func (s *Server) next(p *proxy) (st *step, caughtUp bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for st == nil {
		switch {
		case len(p.snapshot) > 0:
			st = s.difference(p, p.snapshot[0])
			p.snapshot = p.snapshot[1:]
		case !p.snapshotEnded:
			p.snapshot, p.snapshotEnded = nil, true
			return &step{request: snapshotEndRequest()}, false, nil
		case len(p.queue) > 0:
			st = s.difference(p, p.queue[0])
			delete(p.queued, p.queue[0])
			p.queue = p.queue[1:]
		case len(p.questions) > 0:
			q := p.questions[0]
			p.questions = p.questions[1:]
			return &step{request: q.request, question: q}, false, nil
		default:
			caughtUp, p.catchingUp = p.catchingUp, false
			return nil, caughtUp, nil
		}
	}
	if !p.holds(st.uid) {
		p.held[st.uid] = answer{}
	}
	if st.pod != nil {
		// The table may close its descriptor while this one is being sent.
		st.netns, err = duplicate(st.pod.netns)
	}
	return st, false, err
}

// difference returns the request that brings p in step for one pod, or nil.
func (s *Server) difference(p *proxy, uid string) *step {
	want, have := s.pods[uid], p.held[uid].pod
	switch {
	case want == nil:
		if p.holds(uid) {
			return &step{request: deleteRequest(uid), uid: uid}
		}
	case want.netns == nil:
		// ztunnel exits if it gets a keep after the snapshot.
		if !p.snapshotEnded && !p.holds(uid) {
			return &step{request: keepRequest(uid), uid: uid}
		}
	case p == s.newest() || !p.snapshotEnded:
		if have != want {
			return &step{request: addRequest(want.workload), uid: uid, pod: want}
		}
	case have != nil && !os.SameFile(have.identity, want.identity):
		// An older proxy gets no new pods, but must let go of a dead netns.
		return &step{request: deleteRequest(uid), uid: uid}
	}
	return nil
}

// acknowledge records p's reply to a step.
func (s *Server) acknowledge(p *proxy, st *step, r reply) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch st.request.Payload.(type) {
	case *zdspb.Request_Add:
		p.held[st.uid] = answer{pod: st.pod, refusal: r.refusal}
	case *zdspb.Request_Judge:
		st.question.answer = &r
	case *zdspb.Request_Delete:
		delete(p.held, st.uid)
	case *zdspb.Request_SnapshotEnd:
		p.synced = true
	}
	s.changed.Broadcast()
}
