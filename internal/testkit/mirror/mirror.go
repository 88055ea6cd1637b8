// Package mirror subscribes to an xDS server as a proxy does, and keeps what it
// is sent as it was sent. Tests and benchmarks look at a control plane through it.
package mirror

import (
	"context"
	"fmt"
	"maps"
	"sync"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

// Subscribe asks for everything as the proxy namespace/name, and acknowledges
// each response once handle has seen it. It returns when the stream ends.
func Subscribe(ctx context.Context, conn grpc.ClientConnInterface, namespace, name string, handle func(*discoveryv3.DeltaDiscoveryResponse) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := discoveryv3.NewAggregatedDiscoveryServiceClient(conn).DeltaAggregatedResources(ctx)
	if err != nil {
		return err
	}
	node := &corev3.Node{
		Id: fmt.Sprintf("ztunnel~192.0.2.1~%s.%s~%[2]s.svc.cluster.local", name, namespace),
		Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{
			"NAME": structpb.NewStringValue(name), "NAMESPACE": structpb.NewStringValue(namespace),
		}},
	}
	// When a send fails, it is the next receive that tells why.
	for _, typeURL := range []string{xds.AddressType, xds.AuthorizationType} {
		_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: typeURL})
	}
	for {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := handle(response); err != nil {
			return err
		}
		_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: response.TypeUrl, ResponseNonce: response.Nonce})
	}
}

// Mirror holds the resources of one subscription. The zero value is empty.
type Mirror struct {
	mu   sync.Mutex
	held translate.Resources
	err  error
}

// Run follows a server until the stream ends.
func (m *Mirror) Run(ctx context.Context, conn grpc.ClientConnInterface, namespace, name string) {
	err := Subscribe(ctx, conn, namespace, name, func(response *discoveryv3.DeltaDiscoveryResponse) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		if response.TypeUrl == xds.AddressType {
			return apply[workload.Address](&m.held.Addresses, response)
		}
		return apply[security.Authorization](&m.held.Policies, response)
	})
	m.mu.Lock()
	defer m.mu.Unlock()
	m.err = err
}

func apply[T any, M interface {
	*T
	proto.Message
}](held *map[string]*T, response *discoveryv3.DeltaDiscoveryResponse) error {
	if *held == nil {
		*held = map[string]*T{}
	}
	for _, resource := range response.Resources {
		message := new(T)
		if err := resource.Resource.UnmarshalTo(M(message)); err != nil {
			return fmt.Errorf("decoding %s: %w", resource.Name, err)
		}
		(*held)[resource.Name] = message
	}
	for _, name := range response.RemovedResources {
		delete(*held, name)
	}
	return nil
}

// Resources returns what is held now. It fails before both types have been
// answered, and after the stream has ended.
func (m *Mirror) Resources() (translate.Resources, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err != nil {
		return translate.Resources{}, fmt.Errorf("the xDS stream has ended: %w", m.err)
	}
	if m.held.Addresses == nil || m.held.Policies == nil {
		return translate.Resources{}, fmt.Errorf("the xDS server has not answered yet")
	}
	return translate.Resources{Addresses: maps.Clone(m.held.Addresses), Policies: maps.Clone(m.held.Policies)}, nil
}
