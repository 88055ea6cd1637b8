package xdsserver

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Proxy is a client. Caller is proven; the rest is what it says of itself.
type Proxy struct {
	ID        string       `json:"id"`
	Caller    authn.Caller `json:"caller"`
	Node      string       `json:"node,omitempty"`
	IP        netip.Addr   `json:"ip"`
	Network   string       `json:"network,omitempty"`
	Connected time.Time    `json:"connected"`
	// Group is the WorkloadGroup in which a VM asks to be registered.
	Group string `json:"group,omitempty"`
	// Extended is true of ambientd's own proxy. See xds.ExtensionsKey.
	Extended bool `json:"extended"`
}

func newProxy(node *corev3.Node, caller authn.Caller) (Proxy, error) {
	text := func(key string) string { return clip(node.GetMetadata().GetFields()[key].GetStringValue()) }
	id := clip(node.GetId())
	parts := strings.Split(id, "~")
	if len(parts) != 4 {
		return Proxy{}, status.Errorf(codes.InvalidArgument, "node id %q must be type~ip~name.namespace~domain", id)
	}
	ip, err := netip.ParseAddr(parts[1])
	if err != nil {
		return Proxy{}, status.Errorf(codes.InvalidArgument, "node id %q has no valid IP", id)
	}
	if caller != (authn.Caller{}) {
		namespace, account := cmp.Or(text("NAMESPACE"), caller.Namespace), cmp.Or(text("SERVICE_ACCOUNT"), caller.ServiceAccount)
		if namespace != caller.Namespace || account != caller.ServiceAccount {
			return Proxy{}, status.Errorf(codes.PermissionDenied, "the node says it is %s/%s, but its credential is for %s", namespace, account, caller.Account())
		}
	}
	return Proxy{
		ID:        id,
		Caller:    caller,
		Node:      cmp.Or(caller.Node, text("NODE_NAME")),
		IP:        ip.Unmap().WithZone(""),
		Network:   text("NETWORK"),
		Connected: time.Now(),
		Group:     text("AUTO_REGISTER_GROUP"),
		Extended:  text(xds.ExtensionsKey) == "1",
	}, nil
}

// ProxyStatus says how far a proxy has got.
type ProxyStatus struct {
	Proxy
	Addresses Progress `json:"addresses"`
	Policies  Progress `json:"policies"`
	// Generation is the state of the CA that all its certificates have reached. Only an Extended proxy reports it.
	Generation string `json:"generation,omitempty"`
}

// Progress counts in revisions of one type, which are local to a replica.
type Progress struct {
	Current uint64 `json:"current"`
	Sent    uint64 `json:"sent"`
	Acked   uint64 `json:"acked"`
	// Synced is true if the proxy has answered the current revision, or does not subscribe to the type.
	Synced bool `json:"synced"`
	// Refusal is the reason of its last NACK.
	Refusal string `json:"refusal,omitempty"`
}

// Proxies lists the proxies that are connected to this replica, by ID.
func (s *Server) Proxies() []ProxyStatus {
	s.mu.RLock()
	list := make([]ProxyStatus, 0, len(s.streams))
	for st := range s.streams {
		list = append(list, s.status(st))
	}
	s.mu.RUnlock()
	slices.SortFunc(list, func(a, b ProxyStatus) int { return strings.Compare(a.ID, b.ID) })
	return list
}

// status needs s.mu.
func (s *Server) status(st *stream) ProxyStatus {
	st.mu.Lock()
	defer st.mu.Unlock()
	progress := func(t Type) Progress {
		sub, current := st.types[t], s.tables[t].revision
		return Progress{current, sub.sent, sub.ackedAt, !sub.requested || sub.acked && sub.ackedAt == current, sub.refusal}
	}
	return ProxyStatus{st.proxy, progress(Address), progress(Authorization), st.ackedGeneration}
}

func (s *Server) lagging() (n int) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for st := range s.streams {
		if p := s.status(st); !p.Addresses.Synced || !p.Policies.Synced {
			n++
		}
	}
	return n
}

// WaitAcked returns when nothing is staged and every connected proxy has answered all that there is.
func (s *Server) WaitAcked(ctx context.Context) error {
	for {
		s.stageMu.Lock()
		staged := len(s.staged[Address]) + len(s.staged[Authorization])
		s.stageMu.Unlock()
		if staged == 0 && s.lagging() == 0 {
			return nil
		}
		if !pace.Sleep(ctx, 5*time.Millisecond) {
			return ctx.Err()
		}
	}
}

// Workloads decodes every workload that is being served. It returns false if the mesh is not loaded yet.
func (s *Server) Workloads(visit func(*workload.Workload)) bool {
	if !s.synced.Load() {
		return false
	}
	s.mu.RLock()
	all := s.tables[Address].against(nil)
	s.mu.RUnlock()
	for _, wire := range all.resources {
		var resp discoveryv3.DeltaDiscoveryResponse
		var address workload.Address
		if proto.Unmarshal(wire.ReadOnlyData(), &resp) == nil &&
			proto.Unmarshal(resp.GetResources()[0].GetResource().GetValue(), &address) == nil && address.GetWorkload() != nil {
			visit(address.GetWorkload())
		}
	}
	return true
}
