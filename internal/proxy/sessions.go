package proxy

import (
	"maps"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/handover"
)

// sessions keeps a pod with its endpoint, for each port of a Service with sessionAffinity.
type sessions struct {
	mu      sync.Mutex
	byPort  map[sessionKey]session
	pruneAt int
}

type sessionKey struct {
	service string
	port    uint16
}

type session struct {
	endpoint string // its UID
	used     time.Time
}

// longestAffinity is Kubernetes' limit on the time-out.
const longestAffinity = 24 * time.Hour

// Endpoint implements mesh.Sessions.
func (pod *pod) Endpoint(svc *mesh.Service, port uint16) string {
	s := &pod.sessions
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.byPort[sessionKey{svc.Key, port}]; time.Since(last.used) < svc.Affinity {
		return last.endpoint
	}
	return ""
}

func (s *sessions) keep(key sessionKey, latest session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byPort == nil {
		s.byPort = map[sessionKey]session{}
	}
	if len(s.byPort) > s.pruneAt {
		maps.DeleteFunc(s.byPort, func(_ sessionKey, old session) bool { return time.Since(old.used) > longestAffinity })
		s.pruneAt = 2 * len(s.byPort)
	}
	if latest.used.After(s.byPort[key].used) {
		s.byPort[key] = latest
	}
}

func (s *sessions) export() (all []handover.Affinity) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key, last := range s.byPort {
		all = append(all, handover.Affinity{Service: key.service, Port: key.port, Endpoint: last.endpoint, Used: last.used})
	}
	return all
}

func (s *sessions) adopt(all []handover.Affinity) {
	for _, a := range all {
		s.keep(sessionKey{a.Service, a.Port}, session{a.Endpoint, a.Used})
	}
}
