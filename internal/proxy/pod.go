package proxy

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/dns"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

var errPodStopped = errors.New("the pod has left the mesh, or the proxy is exiting")

// pod is one network namespace that the proxy listens in.
type pod struct {
	ztunnelapi.Workload
	proxy *Proxy
	ns    *netns.NS
	// ctx ends when the pod stops.
	ctx    context.Context
	cancel context.CancelFunc

	// shards has one for each worker. The first is the pod's home, which
	// accepts its connections.
	shards         []*shard
	account        tunnel.Account
	client, server tunnel.Config
	open           quota // connections and tunnels
	handshakes     quota
	gate           gate
	reviewing      atomic.Bool // the gate
	// keepsSource says that the application is dialled from a plaintext client's address.
	keepsSource atomic.Bool
	lastPort    atomic.Uint32
	diagnostics diagnostics
	sessions    sessions
	lookups     dns.Lookups
	old         oldConnections
	unwatch     func()
	// graceOver says that a policy which the pod lists has been missing for policyGrace.
	graceOver atomic.Bool

	mu          sync.Mutex
	listeners   []*listener
	dns         podDNS
	identity    string
	releaseCert func()
}

func (p *Proxy) newPod(w ztunnelapi.Workload, ns *netns.NS) *pod {
	pod := &pod{Workload: w, proxy: p, ns: ns, unwatch: p.flows.Watch(w.Namespace)}
	pod.ctx, pod.cancel = context.WithCancel(context.Background())
	pod.account.MaxBuffered = int64(p.config.Limits.BufferedBytes)
	pod.account.Budget = &p.budget
	pod.account.OnLimit = func(limit tunnel.Limit) { p.metrics.reached(pod, limit) }
	pod.client = tunnel.Config{Limits: p.clientLimits(), Account: &pod.account, PeerGone: peerGone}
	pod.server = tunnel.Config{Limits: p.serverLimits(), Account: &pod.account, PeerGone: peerGone}
	home := int(p.nextWorker.Add(1) % uint32(len(p.workers)))
	for i := range p.workers {
		at := (home + i) % len(p.workers)
		sh := &shard{pod: pod, index: i, Worker: p.workers[at], queues: &p.queueReaders[at], links: map[*link]struct{}{}, dialling: map[poolKey]*dial{}}
		sh.plainDials = map[*outbound]struct{}{}
		sh.pool.Dial = sh.dialLink
		pod.shards = append(pod.shards, sh)
	}
	pod.gate = gate{home: pod.shards[0], fd: noSocket, held: map[ends]*heldSYN{}}
	pod.diagnostics.fd = noSocket
	p.descriptors.held.Add(descriptorsPerPod)
	return pod
}

func (pod *pod) String() string { return pod.Namespace + "/" + pod.Name }

// captured is false for a node proxy's own pod, which only takes tunnels.
func (pod *pod) captured() bool { return pod.UID != ownUID || pod.proxy.config.Dedicated }

// workload returns the pod's record, or nil if it has not arrived.
func (pod *pod) workload(s *mesh.Snapshot) *mesh.Workload {
	return s.LocalWorkload(pod.proxy.config.Node, pod.Namespace, pod.Name, pod.ServiceAccount)
}

// holdCertificate keeps the certificate for an identity ready, in place of the
// last one. An empty identity keeps none.
func (pod *pod) holdCertificate(identity string) {
	pod.mu.Lock()
	defer pod.mu.Unlock()
	if pod.ctx.Err() != nil {
		identity = ""
	}
	if identity == pod.identity {
		return
	}
	if pod.releaseCert != nil {
		defer pod.releaseCert()
	}
	pod.identity, pod.releaseCert = identity, nil
	if identity != "" {
		pod.releaseCert = pod.proxy.certs.Hold(identity)
	}
}

// eachShard calls f on each shard's own loop, and waits.
func (pod *pod) eachShard(f func(*shard)) {
	for _, sh := range pod.shards {
		sh.Call(func() { f(sh) })
	}
}

// drain takes no new connection, and leaves the open ones alone.
func (pod *pod) drain() {
	pod.closeListeners()
	pod.eachShard((*shard).drain)
}

func (pod *pod) stop() {
	pod.cancel()
	pod.closeListeners()
	pod.eachShard((*shard).stop)
	pod.holdCertificate("")
	pod.settleOld()
	pod.unwatch()
	pod.ns.Close()
	pod.diagnostics.close()
	pod.proxy.descriptors.held.Add(-descriptorsPerPod)
}
