package xdsclient

import (
	"crypto/tls"
	"fmt"
	"maps"
	"net"
	"strings"
	"testing"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

type (
	request  = discoveryv3.DeltaDiscoveryRequest
	response = discoveryv3.DeltaDiscoveryResponse
	resource = discoveryv3.Resource
)

// script is a stock gRPC server, with istiod's 4 MiB limit, that hands each stream to the test.
type script struct {
	discoveryv3.UnimplementedAggregatedDiscoveryServiceServer
	t       *testing.T
	streams chan *turn
	client  *Client
	store   *mesh.Store
}

type turn struct {
	t      *testing.T
	stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer
	first  map[string]*request
	end    chan struct{}
}

func (s *script) DeltaAggregatedResources(stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesServer) error {
	t := &turn{s.t, stream, map[string]*request{}, make(chan struct{})}
	for range 2 {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		t.first[req.TypeUrl] = req
	}
	s.streams <- t
	select {
	case <-t.end:
	case <-stream.Context().Done():
	}
	return nil
}

func start(t *testing.T, options ...grpc.ServerOption) *script {
	cert := certificates.NewRoot("root").Leaf("spiffe://td/control", time.Now().Add(-time.Hour), 2*time.Hour)
	g := grpc.NewServer(append(options, grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{cert.TLS()}})))...)
	s := &script{t: t, streams: make(chan *turn, 8), store: mesh.NewStore()}
	discoveryv3.RegisterAggregatedDiscoveryServiceServer(g, s)
	lis := expect.Must(net.Listen("tcp", "127.0.0.1:0"))
	go g.Serve(lis) //nolint:errcheck // It ends with Stop.
	t.Cleanup(g.Stop)
	s.client = expect.Must(New(Options{
		Conn:    controlconn.Options{Address: lis.Addr().String(), RootCA: string(cert.RootPEM())},
		PodName: "proxy", PodNamespace: "mesh", InstanceIP: "10.0.0.9", NodeName: "n1",
	}, s.store))
	setup.Start(t, s.client.Run)
	return s
}

func (s *script) accept() *turn {
	select {
	case t := <-s.streams:
		return t
	case <-time.After(2 * time.Minute):
		s.t.Fatal("the client did not connect")
		return nil
	}
}

func (s *script) ready() bool {
	select {
	case <-s.client.Ready():
		return true
	default:
		return false
	}
}

// push returns the reason of a NACK, or nothing for an ACK.
func (t *turn) push(resp *response) string {
	t.t.Helper()
	if resp.Nonce == "" {
		resp.Nonce = "nonce+"
	}
	expect.Error(t.t, t.stream.Send(resp), "")
	answer, err := t.stream.Recv()
	if err != nil || answer.TypeUrl != resp.TypeUrl || answer.ResponseNonce != resp.Nonce {
		t.t.Fatalf("got answer %v, %v", answer, err)
	}
	return answer.GetErrorDetail().GetMessage()
}

func addresses(resources ...*resource) *response {
	return &response{TypeUrl: xds.AddressType, Resources: resources}
}

func pack(w *workload.Workload) *resource {
	return &resource{Name: w.Uid, Version: "0123456789abcdef", Resource: expect.Must(anypb.New(&workload.Address{Type: &workload.Address_Workload{Workload: w}}))}
}

func pod(uid string, ip ...byte) *resource {
	return pack(&workload.Workload{Uid: uid, Name: uid, Namespace: "ns", Addresses: [][]byte{ip}})
}

func policy(name string, action security.Action) *response {
	return &response{TypeUrl: xds.AuthorizationType, Resources: []*resource{
		{Name: "ns/" + name, Resource: expect.Must(anypb.New(&security.Authorization{Name: name, Namespace: "ns", Action: action}))},
	}}
}

func TestBadResourceIsRefusedAndTheRestApplied(t *testing.T) {
	s := start(t)
	stream := s.accept()
	if id := stream.first[xds.AddressType].Node.Id; id != "ztunnel~10.0.0.9~proxy.mesh~mesh.svc.cluster.local" {
		t.Errorf("node id %q", id)
	}
	stream.push(addresses(pod("kept", 10, 0, 0, 1)))
	short, garbage := pod("kept", 10, 0, 0), pod("garbage", 10, 0, 0, 3)
	short.Version, garbage.Resource.Value = "2", []byte{0xff}
	reason := stream.push(addresses(short, pod("good", 10, 0, 0, 2), garbage, &resource{Name: "empty"}))
	for _, name := range []string{"kept: ", "garbage: ", "empty: "} {
		if !strings.Contains(reason, name) {
			t.Errorf("the NACK %q does not name %s", reason, name)
		}
	}
	if held := maps.Collect(s.store.Snapshot().AddressVersions()); len(held) != 2 || held["good"] == "" || held["kept"] != held["good"] {
		t.Errorf("the store holds %v", held)
	}
}

func TestReadinessNeedsAllAddressesAndAcceptedPolicies(t *testing.T) {
	for name, first := range map[string][]*response{
		"a refused policy":  {addresses(), policy("bad", 7)},
		"a part of a push":  {policy("p", 0), {TypeUrl: xds.AddressType, SystemVersionInfo: "3", Nonce: "3" + xds.MoreSuffix}},
		"only one of types": {addresses()},
	} {
		t.Run(name, func(t *testing.T) {
			s := start(t)
			stream := s.accept()
			// Each is sent twice, so that the first has been dealt with in full.
			for _, resp := range append(first, first...) {
				stream.push(resp)
			}
			if s.ready() {
				t.Fatal("ready too early")
			}
			stream.push(policy("p", 0))
			stream.push(addresses(pod("bad", 1)))
			expect.Eventually(t, "readiness", s.ready)
		})
	}
}

func TestPoliciesAndTheWorkloadsThatNameThemChangeTogether(t *testing.T) {
	s := start(t)
	stream := s.accept()
	first, middle, last := policy("p", 0), addresses(pod("web", 10, 0, 0, 1)), &response{TypeUrl: xds.AuthorizationType, SystemVersionInfo: "3", Nonce: "3"}
	first.SystemVersionInfo, first.Nonce = "3", "3"+xds.MoreSuffix
	for _, resp := range []*response{first, middle, last} {
		expect.NoError(t, stream.stream.Send(resp))
		for range 100 {
			if held := s.store.Snapshot(); (held.Policy("ns/p") == nil) != (held.Workload("web") == nil) {
				t.Fatal("the store shows half of the change")
			}
			time.Sleep(100 * time.Microsecond)
		}
	}
	expect.Eventually(t, "the change", func() bool { return s.store.Snapshot().Workload("web") != nil })
}

func TestStateOutlivesTheStreamAndIsResumed(t *testing.T) {
	s := start(t)
	stream := s.accept()
	stream.push(addresses(pod("a", 10, 0, 0, 1), pod("b", 10, 0, 0, 2)))
	stream.push(policy("p", 0))
	close(stream.end)

	stream = s.accept()
	_, listsPolicy := stream.first[xds.AuthorizationType].InitialResourceVersions["ns/p"]
	if held := stream.first[xds.AddressType].InitialResourceVersions; len(held) != 2 || held["a"] == "" || !listsPolicy {
		t.Fatalf("resumed with %v", stream.first)
	}
	stream.push(&response{TypeUrl: xds.AddressType, RemovedResources: []string{"b"}})
	stream.push(&response{TypeUrl: xds.AuthorizationType, RemovedResources: []string{"ns/p"}})
	if snap := s.store.Snapshot(); snap.Workload("a") == nil || snap.Workload("b") != nil || snap.Policy("ns/p") != nil {
		t.Error("want only workload a")
	}
}

func bigMesh(n int) []*resource {
	all := make([]*resource, n)
	for i := range all {
		name := fmt.Sprintf("checkout-7d9c6b5f4-%06d", i)
		w := &workload.Workload{Uid: "Kubernetes//Pod/shop/" + name, Name: name, Namespace: "shop", Addresses: [][]byte{{10, byte(i >> 16), byte(i >> 8), byte(i)}}}
		if i < 2700 {
			w.Services = map[string]*workload.PortList{"shop/checkout.shop.svc.cluster.local": {Ports: []*workload.Port{{ServicePort: 80, TargetPort: 8080}}}}
		}
		all[i] = pack(w)
	}
	return all
}

func TestResumeThatCannotListEverythingFallsBackCleanly(t *testing.T) {
	for name, c := range map[string]struct{ workloads, limit int }{
		"istiod's default limit": {70_000, 4 << 20},
		"a smaller limit":        {5000, 200 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			s, all := start(t, grpc.MaxRecvMsgSize(c.limit)), bigMesh(c.workloads)
			stream := s.accept()
			stream.push(addresses(all...))
			changes := make(chan mesh.Change, 8)
			s.store.Subscribe(func(c mesh.Change) { changes <- c })
			close(stream.end)

			// Everything is sent again, but for one workload that the server cannot know the client to hold.
			stream = s.accept()
			listed := stream.first[xds.AddressType].InitialResourceVersions
			var resent []*resource
			deleted := ""
			for _, r := range all {
				if deleted == "" && listed[r.Name] == "" {
					deleted = r.Name
				} else {
					resent = append(resent, r)
				}
			}
			if deleted == "" || len(listed) < c.workloads/4 {
				t.Fatalf("%d of %d workloads were listed", len(listed), c.workloads)
			}
			stream.push(addresses(resent...))
			// The data path sees one change of one workload, so it has nothing to pause for.
			if got := (<-changes).Workloads; len(changes) > 0 || len(got) != 1 || got[0].New != nil || got[0].Old.UID() != deleted {
				t.Errorf("the resend changed %d workloads, want only the removal of %s", len(got), deleted)
			}
		})
	}
}

func FuzzDecodeResponse(f *testing.F) {
	f.Add(expect.Must(proto.Marshal(&response{TypeUrl: "t", Nonce: "n", RemovedResources: []string{"x"}, Resources: bigMesh(2)})), 7)
	f.Add([]byte{0x12, 0xff, 0xff, 0xff, 0xff, 0x0f}, 1)
	f.Add([]byte{0x78, 0x01, 0x7d, 1, 2, 3, 4}, 3)
	f.Fuzz(func(t *testing.T, data []byte, cut int) {
		cut = min(max(cut, 0), len(data))
		var resources []*resource
		raw := rawResponse{mem.BufferSlice{mem.SliceBuffer(data[:cut]), mem.SliceBuffer(data[cut:])}}
		got, err := raw.decode(func(r *resource, _ error) { resources = append(resources, proto.CloneOf(r)) })
		var want response
		if proto.Unmarshal(data, &want) != nil || len(want.ProtoReflect().GetUnknown()) > 0 {
			return
		}
		expect.Error(t, err, "")
		got.Resources = resources
		if !proto.Equal(got, &want) {
			t.Errorf("got %v, want %v", got, &want)
		}
	})
}
