//go:build linux

package controlbench

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/mesh/xds"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/testkit/mirror"
)

// Plane is a running control plane and its simulated proxies.
type Plane struct {
	cluster *Cluster
	process *lab.Process

	life    context.Context
	end     context.CancelCauseFunc
	proxies sync.WaitGroup
	count   int
	acks    chan ack
}

// ack is one proxy's receipt of one resource.
type ack struct {
	resource string
	at       time.Time
}

// StartControl runs `ambientd control`, and returns when it is ready.
func (c *Cluster) StartControl(ctx context.Context, program string) (*Plane, error) {
	process, err := c.lab.StartProcess(nil, program, "control", "--kubeconfig", c.lab.Kubeconfig, "--name", "control", "--cacerts", "")
	if err != nil {
		return nil, err
	}
	err = lab.Await(ctx, "control", func(ctx context.Context) error {
		_, err := call(ctx, c.lab.HTTPClient(), http.MethodGet, "http://127.0.0.1:15014/readyz", nil)
		return err
	})
	if err != nil {
		process.Stop()
		return nil, err
	}
	return c.newPlane(ctx, process), nil
}

// StartIstiod runs istiod, and returns when it is ready.
func (c *Cluster) StartIstiod(ctx context.Context, program string) (*Plane, error) {
	istiod, err := c.lab.StartIstiod(ctx, program)
	if err != nil {
		return nil, err
	}
	return c.newPlane(ctx, istiod.Process), nil
}

func (c *Cluster) newPlane(ctx context.Context, process *lab.Process) *Plane {
	p := &Plane{cluster: c, process: process, acks: make(chan ack, 1<<16)}
	p.life, p.end = context.WithCancelCause(ctx)
	return p
}

// PID returns the control plane's process id.
func (p *Plane) PID() int { return p.process.PID() }

// Stop ends the proxies and the control plane.
func (p *Plane) Stop() {
	p.end(nil)
	p.proxies.Wait()
	p.process.Stop()
}

// Connect starts the proxies, each on a TLS connection of its own, and returns
// when all have received the whole mesh.
func (p *Plane) Connect(proxies int) error {
	roots := x509.NewCertPool()
	err := lab.Await(p.life, "the root", func(ctx context.Context) error {
		root, err := p.cluster.lab.Client.CoreV1().ConfigMaps(system).Get(ctx, "istio-ca-root-cert", metav1.GetOptions{})
		if err == nil {
			roots.AppendCertsFromPEM([]byte(root.Data["root-cert.pem"]))
		}
		return err
	})
	if err != nil {
		return err
	}
	// A few at a time, since each holds a whole response in this process's memory.
	loading := make(chan struct{}, 8)
	for i := range proxies + cap(loading) {
		select {
		case loading <- struct{}{}:
		case <-p.life.Done():
			return context.Cause(p.life)
		}
		if i < proxies {
			p.proxies.Go(func() { p.end(p.simulate(i, roots, func() { <-loading })) })
		}
	}
	p.count = proxies
	return nil
}

func (p *Plane) simulate(number int, roots *x509.CertPool, loaded func()) error {
	conn, err := grpc.NewClient("passthrough:///"+lab.IstiodTLS,
		grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, ServerName: "istiod.istio-system.svc"})),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(skimmer{}), grpc.MaxCallRecvMsgSize(controlconn.MaxResponseSize), grpc.WaitForReady(true)),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return p.cluster.lab.DialContext(ctx, "tcp", address)
		}))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(p.life, "authorization", "Bearer "+p.cluster.token, "clusterid", "Kubernetes")
	received := 0
	err = mirror.Subscribe(ctx, conn, system, fmt.Sprint("proxy-", number), func(response *discoveryv3.DeltaDiscoveryResponse) error {
		if response.TypeUrl != xds.AddressType {
			return nil
		}
		if received < p.cluster.pods {
			if received += len(response.Resources); received >= p.cluster.pods {
				loaded()
			}
			return nil
		}
		for _, resource := range response.Resources {
			select {
			case p.acks <- ack{resource.Name, time.Now()}:
			case <-ctx.Done():
			}
		}
		return nil
	})
	return fmt.Errorf("proxy %d: %w", number, err)
}

// Change edits one pod, and returns the time from before that request to the
// moment when the last proxy acknowledges it.
func (p *Plane) Change() (time.Duration, error) {
	began := time.Now()
	resource, err := p.cluster.editPod(p.life)
	if err != nil {
		return 0, err
	}
	var last time.Duration
	for waiting := p.count; waiting > 0; {
		select {
		case a := <-p.acks:
			if a.resource == resource {
				waiting, last = waiting-1, max(last, a.at.Sub(began))
			}
		case <-p.life.Done():
			return 0, fmt.Errorf("with %d proxies yet to acknowledge: %w", waiting, context.Cause(p.life))
		}
	}
	return last, nil
}

// skimmer leaves the resources of a large response undecoded, so that the
// simulated proxies do not take the processor from the control plane.
type skimmer struct{}

func (skimmer) Name() string                  { return "proto" }
func (skimmer) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }

func (skimmer) Unmarshal(data []byte, v any) error {
	const resourcesField, large = 2, 64 << 10
	response := v.(*discoveryv3.DeltaDiscoveryResponse)
	if len(data) < large {
		return proto.Unmarshal(data, response)
	}
	var rest []byte
	var resources []*discoveryv3.Resource
	for unnamed := new(discoveryv3.Resource); len(data) > 0; {
		field, _, size := protowire.ConsumeField(data)
		if size < 0 {
			return errors.New("malformed response")
		}
		if field == resourcesField {
			resources = append(resources, unnamed)
		} else {
			rest = append(rest, data[:size]...)
		}
		data = data[size:]
	}
	err := proto.Unmarshal(rest, response)
	response.Resources = resources
	return err
}
