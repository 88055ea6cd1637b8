package xdsclient

import (
	"fmt"
	"slices"
	"testing"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// clusterPush returns the encoded responses for a cluster with 10 pods for each Service and 100 for each node.
func clusterPush(workloads int) (responses [][]byte) {
	ip := func(first byte, n int) []byte { return []byte{first, byte(n >> 16), byte(n >> 8), byte(n)} }
	ports := []*workload.Port{{ServicePort: 80, TargetPort: 8080}}
	var resources []*discoveryv3.Resource
	add := func(name string, m *workload.Address) {
		value := expect.Must(proto.MarshalOptions{Deterministic: true}.Marshal(m))
		resources = append(resources, &discoveryv3.Resource{Name: name, Version: "0123456789abcdef", Resource: &anypb.Any{TypeUrl: xds.AddressType, Value: value}})
	}
	for i := range workloads {
		app, namespace := fmt.Sprint("application-", i/10), fmt.Sprint("namespace-", i/1000)
		hostname := app + "." + namespace + ".svc.cluster.local"
		if i%10 == 0 {
			add(namespace+"/"+hostname, &workload.Address{Type: &workload.Address_Service{Service: &workload.Service{
				Name: app, Namespace: namespace, Hostname: hostname, Ports: ports, Addresses: []*workload.NetworkAddress{{Address: ip(100, i/10)}},
			}}})
		}
		name := fmt.Sprintf("%s-7d9f8b6c5d-%05x", app, i)
		uid := "Kubernetes//Pod/" + namespace + "/" + name
		add(uid, &workload.Address{Type: &workload.Address_Workload{Workload: &workload.Workload{
			Uid: uid, Name: name, Namespace: namespace, Addresses: [][]byte{ip(10, i+1)},
			TunnelProtocol: workload.TunnelProtocol_HBONE, ServiceAccount: app, Node: fmt.Sprint("worker-", i%(workloads/100+1)),
			WorkloadName: app, CanonicalName: app, CanonicalRevision: "latest", ClusterId: "Kubernetes",
			Services: map[string]*workload.PortList{namespace + "/" + hostname: {Ports: ports}},
		}}})
	}
	parts := slices.Collect(slices.Chunk(resources, 2000))
	for i, part := range parts {
		resp := &discoveryv3.DeltaDiscoveryResponse{TypeUrl: xds.AddressType, Resources: part, SystemVersionInfo: "1", Nonce: "1"}
		if i < len(parts)-1 {
			resp.Nonce += xds.MoreSuffix
		}
		responses = append(responses, expect.Must(proto.Marshal(resp)))
	}
	return responses
}

// replay is a stream whose server has already sent everything.
type replay struct {
	grpc.ClientStream
	responses [][]byte
}

func (*replay) SendMsg(any) error { return nil }

func (r *replay) RecvMsg(m any) error {
	m.(*rawResponse).data, r.responses = mem.BufferSlice{mem.SliceBuffer(r.responses[0])}, r.responses[1:]
	return nil
}

func loadPush(t testing.TB, store *mesh.Store, responses [][]byte) {
	counter := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "any"}, []string{"type"})
	stream := &replay{responses: responses}
	s := &session{stream: stream, Client: &Client{store: store, messages: counter, bytes: counter, missing: map[string]bool{xds.AddressType: true}}}
	for len(stream.responses) > 0 {
		var raw rawResponse
		expect.NoError(t, stream.RecvMsg(&raw))
		applied, err := s.apply(&raw)
		if err != nil || applied[0].refused > 0 {
			t.Fatal(err, applied)
		}
	}
}

func BenchmarkLoad100000Workloads(b *testing.B) {
	responses := clusterPush(100_000)
	b.ReportAllocs()
	for b.Loop() {
		loadPush(b, mesh.NewStore(), responses)
	}
}

func TestAFirstPushIsOneChangeAndAllocatesLittle(t *testing.T) {
	const workloads = 5000
	responses, changes := clusterPush(workloads), 0
	allocations := testing.AllocsPerRun(1, func() {
		store := mesh.NewStore()
		changes = 0
		store.Subscribe(func(mesh.Change) { changes++ })
		loadPush(t, store, responses)
	})
	expect.Equal(t, "changes", changes, 1)
	if each := allocations / workloads; each > 20 {
		t.Errorf("a workload takes %.0f allocations", each)
	}
}
