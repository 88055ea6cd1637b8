package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/ambientd/ambientd/internal/control/xdsserver"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sandbox"
)

var (
	timeToReady = measure{Name: "time to ready", Unit: "s"}
	cpuToLoad   = measure{Name: "proxy CPU", Unit: "s"}
)

func scaleSection(o *options) section {
	return section{
		name: "scale", about: "proxy memory with many workloads", suits: subject.isOwnProxy,
		trials: []trial{{strconv.Itoa(o.workloads), runScale}},
		finish: func(ctx context.Context, t *testbed) error { return t.renew(ctx) },
	}
}

// runScale points one proxy at an xDS server of the benchmark's own, since a
// sandbox would make a network namespace for every pod.
func runScale(ctx context.Context, t *testbed) (readings, error) {
	root, pair := newCertificates()
	certificate, err := tls.X509KeyPair(pair, pair)
	if err != nil {
		return nil, err
	}
	rootFile := filepath.Join(t.dir, "xds-root.pem")
	if err := os.WriteFile(rootFile, root, 0o600); err != nil {
		return nil, err
	}
	xds := xdsserver.New(xdsserver.Options{Registerer: prometheus.NewRegistry(), Log: slog.New(slog.DiscardHandler)})
	if err := xds.Update(largeCluster(t.options.workloads)...); err != nil {
		return nil, err
	}
	xds.MarkSynced()
	listener, err := t.sandbox.Listen(ctx, "control", "tcp", netip.MustParseAddrPort(sandbox.ControlAddr).Addr().String()+":0")
	if err != nil {
		return nil, err
	}
	rpc := grpc.NewServer(append(xdsserver.GRPCOptions(), grpc.Creds(credentials.NewServerTLSFromCert(&certificate)))...)
	xds.Register(rpc)

	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer rpc.Stop()
	serving.Go(func() { _ = xds.Run(ctx) })
	serving.Go(func() { _ = rpc.Serve(listener) })

	proxy := t.proxy
	proxy.Env = slices.Concat(proxy.Env, []string{
		"XDS_ADDRESS=" + listener.Addr().String(), "XDS_ROOT_CA=" + rootFile, "ALT_XDS_HOSTNAME=" + certificateName,
	})
	began := time.Now()
	if err := t.sandbox.Restart(ctx, sandbox.Proxy, sandbox.RestartOptions{Node: across.node, Kill: true, Program: &proxy}); err != nil {
		return nil, err
	}
	if err := xds.WaitAcked(ctx); err != nil {
		return nil, err
	}
	took := time.Since(began)
	values, err := t.settledMemory(ctx, across)
	if err != nil {
		return nil, err
	}
	proxies, err := t.proxies(ctx, across)
	if err != nil {
		return nil, err
	}
	spent, err := proxies[1:].cpu()
	values[timeToReady], values[cpuToLoad] = took.Seconds(), spent.Seconds()
	return values, err
}

// largeCluster has 10 pods for each Service, 100 for each node and 1,000 for each
// namespace.
func largeCluster(workloads int) []xdsserver.Change {
	ip := func(first byte, n int) []byte { return []byte{first, byte(n >> 16), byte(n >> 8), byte(n)} }
	ports := []*workload.Port{{ServicePort: 80, TargetPort: 8080}}
	var changes []xdsserver.Change
	for i := range workloads {
		app, namespace := fmt.Sprint("application-", i/10), fmt.Sprint("namespace-", i/1000)
		hostname := app + "." + namespace + ".svc.cluster.local"
		if i%10 == 0 {
			changes = append(changes, xdsserver.Change{Type: xdsserver.Address, Name: namespace + "/" + hostname, Message: &workload.Address{
				Type: &workload.Address_Service{Service: &workload.Service{
					Name: app, Namespace: namespace, Hostname: hostname, Ports: ports,
					Addresses: []*workload.NetworkAddress{{Address: ip(100, 64<<16+i/10)}},
				}},
			}})
		}
		name := fmt.Sprintf("%s-7d9f8b6c5d-%05x", app, i)
		uid := "Kubernetes//Pod/" + namespace + "/" + name
		changes = append(changes, xdsserver.Change{Type: xdsserver.Address, Name: uid, Message: &workload.Address{
			Type: &workload.Address_Workload{Workload: &workload.Workload{
				Uid: uid, Name: name, Namespace: namespace, Addresses: [][]byte{ip(10, i+1)},
				TunnelProtocol: workload.TunnelProtocol_HBONE, ServiceAccount: app, Node: fmt.Sprint("worker-", i%(workloads/100+1)),
				WorkloadName: app, CanonicalName: app, CanonicalRevision: "latest", ClusterId: "Kubernetes",
				Services: map[string]*workload.PortList{namespace + "/" + hostname: {Ports: ports}},
			}},
		}})
	}
	return changes
}
