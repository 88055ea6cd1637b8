package xdsserver

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

type request = discoveryv3.DeltaDiscoveryRequest

// bed is a server on an in-memory listener, so that tests run on synctest's clock.
type bed struct {
	*Server
	t   *testing.T
	lis *bufconn.Listener
}

func run(t *testing.T, o Options, test func(*bed)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bed{New(o), t, bufconn.Listen(32 << 10)}
		g := grpc.NewServer(GRPCOptions()...)
		b.Register(g)
		setup.Start(t, b.Run)
		go g.Serve(b.lis) //nolint:errcheck // It ends with Stop.
		t.Cleanup(g.Stop)
		test(b)
	})
}

func (b *bed) set(changes ...Change) {
	expect.NoError(b.t, b.Update(changes...))
	time.Sleep(time.Second)
}

func pod(name, node string) Change {
	return Change{Address, name, &workload.Address{Type: &workload.Address_Workload{Workload: &workload.Workload{Uid: name, Node: node}}}}
}

// peer is an independent client: stock messages and the stock codec.
type peer struct {
	t      *testing.T
	stream discoveryv3.AggregatedDiscoveryService_DeltaAggregatedResourcesClient
	held   map[string]string
}

func (b *bed) connect(metadata map[string]any, held map[string]string) *peer {
	conn := expect.Must(grpc.NewClient("passthrough:///test", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithInitialWindowSize(1<<16), grpc.WithInitialConnWindowSize(1<<16),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return b.lis.DialContext(ctx) })))
	b.t.Cleanup(func() { conn.Close() })
	p := &peer{b.t, expect.Must(discoveryv3.NewAggregatedDiscoveryServiceClient(conn).DeltaAggregatedResources(b.t.Context())), map[string]string{}}
	maps.Copy(p.held, held)
	node := &corev3.Node{Id: "ztunnel~10.0.0.1~p.ns~ns.svc.cluster.local", Metadata: expect.Must(structpb.NewStruct(metadata))}
	_ = p.stream.Send(&request{Node: node, TypeUrl: xds.AddressType, InitialResourceVersions: held})
	return p
}

// next acknowledges a response, and describes it.
func (p *peer) next() string {
	p.t.Helper()
	resp, err := p.stream.Recv()
	expect.NoError(p.t, err)
	var changes []string
	for _, r := range resp.Resources {
		changes, p.held[r.Name] = append(changes, "+"+r.Name), r.Version
	}
	for _, name := range resp.RemovedResources {
		changes = append(changes, "-"+name)
		delete(p.held, name)
	}
	_ = p.stream.Send(&request{TypeUrl: resp.TypeUrl, ResponseNonce: resp.Nonce})
	slices.Sort(changes)
	return strings.Join(changes, " ")
}

func (p *peer) expect(responses ...string) {
	p.t.Helper()
	for _, want := range responses {
		if got := p.next(); got != want {
			p.t.Fatalf("got %q, want %q", got, want)
		}
	}
}

func (p *peer) expectEnd(code codes.Code) {
	p.t.Helper()
	for {
		if _, err := p.stream.Recv(); status.Code(err) == code {
			return
		} else if err != nil {
			p.t.Fatalf("the stream ended with %v, want %v", err, code)
		}
	}
}

func TestOnlyRealChangesAreSentInOnePush(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.connect(nil, nil).expectEnd(codes.Unavailable)
		b.MarkSynced()
		p := b.connect(nil, nil)
		p.expect("")
		for _, name := range []string{"a", "b", "c"} {
			_ = b.Update(pod(name, "1"))
			time.Sleep(10 * time.Millisecond)
		}
		p.expect("+a +b +c")
		b.set(pod("a", "1"), Change{Type: Address, Name: "unknown"}, pod("b", "2"), pod("b", "1"))
		b.set(pod("c", "2"), Change{Type: Address, Name: "a"})
		p.expect("+c -a")
	})
}

func TestSteadyChangesDoNotPostponeAPush(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.MarkSynced()
		b.connect(nil, nil).expect("")
		for i := range 60 {
			_ = b.Update(pod("a", fmt.Sprint(i)))
			time.Sleep(10 * time.Millisecond)
		}
		if sent := b.Proxies()[0].Addresses.Sent; sent != 1 {
			b.t.Errorf("%d pushes in 600 ms, want 1", sent)
		}
	})
}

func TestReconnectingProxyGetsOnlyWhatItMissed(t *testing.T) {
	var held map[string]string
	run(t, Options{}, func(b *bed) {
		b.set(pod("same", "1"), pod("changed", "1"), pod("deleted", "1"))
		b.MarkSynced()
		p := b.connect(nil, nil)
		p.next()
		held = p.held
	})
	run(t, Options{}, func(replica *bed) {
		replica.set(pod("same", "1"), pod("changed", "2"), pod("new", "1"))
		replica.MarkSynced()
		replica.connect(nil, held).expect("+changed +new -deleted")
	})
}

func TestSlowProxyHoldsBackNobodyAndCatchesUp(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.MarkSynced()
		slow, fast := b.connect(nil, nil), b.connect(nil, nil)
		fast.expect("")
		random := rand.New(rand.NewPCG(1, 2))
		const rounds = 60
		for i := range rounds {
			changes := []Change{pod("big", fmt.Sprint(i, strings.Repeat("x", 100<<10)))}
			for range 5 {
				c := pod(fmt.Sprint(random.IntN(20)), fmt.Sprint(random.IntN(3)))
				if random.IntN(2) == 0 {
					c.Message = nil
				}
				changes = append(changes, c)
			}
			b.set(changes...)
			fast.next()
		}
		synctest.Wait()
		if n := b.lagging(); n != 1 {
			b.t.Fatalf("%d proxies lag, want only the slow one", n)
		}
		responses := 0
		for ; b.lagging() > 0; synctest.Wait() {
			slow.next()
			responses++
		}
		if !maps.Equal(slow.held, fast.held) || responses > rounds/4 {
			b.t.Errorf("after %d responses the slow proxy holds %v, want %v", responses, slow.held, fast.held)
		}
		b.set(pod("big", ""))
		b.mu.RLock()
		defer b.mu.RUnlock()
		if table := b.tables[Address]; table.removed.Len() > 0 || len(table.byName) != len(fast.held) {
			b.t.Errorf("%d removals are still remembered", table.removed.Len())
		}
	})
}

func TestSilentProxyIsDroppedAndAnIdleOneIsNot(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.MarkSynced()
		silent, idle := b.connect(nil, nil), b.connect(nil, nil)
		idle.expect("")
		time.Sleep(2 * stallTimeout)
		silent.expectEnd(codes.DeadlineExceeded)
		b.set(pod("a", "1"))
		idle.expect("+a")
	})
}

func TestProxiesStartAFewAtATimeAndSlowOnesLoseTheirTurn(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.MarkSynced()
		start := time.Now()
		for range maxStarting + 1 {
			b.connect(nil, nil).expect("")
		}
		for range maxStarting {
			b.connect(nil, nil)
		}
		synctest.Wait()
		b.connect(nil, nil).expect("")
		if waited := time.Since(start); waited != startingTime {
			b.t.Errorf("served after %v, want a wait only behind the silent proxies", waited)
		}
	})
}

func TestAcknowledgementsAndRefusalsAreTracked(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.MarkSynced()
		p := b.connect(nil, nil)
		p.expect("")
		_ = b.Update(pod("a", "1"))
		ctx, cancel := context.WithTimeout(b.t.Context(), 10*time.Second)
		defer cancel()
		expect.Error(b.t, b.WaitAcked(ctx), "deadline")
		nonce := expect.Must(p.stream.Recv()).Nonce
		_ = p.stream.Send(&request{TypeUrl: xds.AddressType, ResponseNonce: nonce, ErrorDetail: status.New(codes.InvalidArgument, "a: bad").Proto()})
		expect.NoError(b.t, b.WaitAcked(b.t.Context()))
		if got, want := b.Proxies()[0].Addresses, (Progress{1, 1, 1, true, "a: bad"}); got != want {
			b.t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestPolicyOutlivesTheWorkloadsThatNameIt(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.set(Change{Authorization, "old", &security.Authorization{Name: "old"}})
		b.MarkSynced()
		p := b.connect(nil, nil)
		p.expect("")
		_ = p.stream.Send(&request{TypeUrl: xds.AuthorizationType})
		p.expect("+old")
		b.set(pod("a", "1"), Change{Type: Authorization, Name: "old"}, Change{Authorization, "new", &security.Authorization{Name: "new"}})
		p.expect("+new", "+a", "-old")
		expect.NoError(b.t, b.WaitAcked(b.t.Context()))
	})
}

func TestOnlyOurProxyGetsALargePushInParts(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		for i := range chunkSize + 1 {
			_ = b.Update(pod(fmt.Sprint(i), "1"))
		}
		b.MarkSynced()
		ztunnel, ours := b.connect(nil, nil), b.connect(map[string]any{xds.ExtensionsKey: "1"}, nil)
		ztunnel.next()
		ours.next()
		synctest.Wait()
		if len(ztunnel.held) != chunkSize+1 || len(ours.held) != chunkSize || b.lagging() != 1 {
			b.t.Errorf("first responses held %d and %d resources, and %d proxies lag", len(ztunnel.held), len(ours.held), b.lagging())
		}
	})
}

func TestOnDemandNamesAreAnswered(t *testing.T) {
	run(t, Options{}, func(b *bed) {
		b.set(pod("a", "1"))
		b.MarkSynced()
		p := b.connect(nil, nil)
		p.expect("+a")
		_ = p.stream.Send(&request{TypeUrl: xds.AddressType, ResourceNamesSubscribe: []string{"a", "/10.9.9.9"}})
		p.expect("+a -/10.9.9.9")
	})
}

func TestNodeMustMatchItsCredential(t *testing.T) {
	caller := authn.Caller{Namespace: "ns", ServiceAccount: "proxy", Node: "real"}
	run(t, Options{Authenticate: func(context.Context) (authn.Caller, error) { return caller, nil }}, func(b *bed) {
		b.MarkSynced()
		b.connect(map[string]any{"NAMESPACE": "other"}, nil).expectEnd(codes.PermissionDenied)
		b.connect(map[string]any{"SERVICE_ACCOUNT": "other"}, nil).expectEnd(codes.PermissionDenied)
		p := b.connect(map[string]any{"NAMESPACE": "ns", "NODE_NAME": "claimed"}, nil)
		p.expect("")
		if node := b.Proxies()[0].Node; node != "real" {
			b.t.Errorf("the proxy is listed on node %q", node)
		}
		_ = p.stream.Send(&request{TypeUrl: "type.googleapis.com/envoy.config.cluster.v3.Cluster"})
		p.expectEnd(codes.InvalidArgument)
	})
}
