package proxy

import (
	"fmt"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// The limits that the proxy counts, besides those of package tunnel.
const (
	limitDescriptors  tunnel.Limit = "descriptors"
	limitConnections  tunnel.Limit = "pod_connections"
	limitPeer         tunnel.Limit = "peer_connections"
	limitHandshakes   tunnel.Limit = "handshakes"
	limitHeldSYNs     tunnel.Limit = "held_syns"
	limitConnectTime  tunnel.Limit = "connect_timeout"
	limitWorkloadWait tunnel.Limit = "workload_wait"
)

const (
	// A pod may hold fairShare times as many descriptors as are still free, and a
	// peer likewise of a pod's connections. So one alone can take eight ninths,
	// and however many are greedy, some are left for a newcomer.
	fairShare = 8
	// reservedDescriptors is the most that is set aside for the control plane and the HTTP ports.
	reservedDescriptors = 256
	// descriptorsPerPod covers a pod's namespace, listeners and netlink sockets.
	descriptorsPerPod = 10
)

// descriptors is the process's budget for pods and their connections.
type descriptors struct {
	limit int64
	held  atomic.Int64
}

// init takes the limit from the kernel unless a lower one is configured. Go
// has already raised the soft limit to the hard one.
func (d *descriptors) init(configured int) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return fmt.Errorf("reading the descriptor limit: %w", err)
	}
	d.limit = int64(min(limit.Cur, math.MaxInt32))
	if configured > 0 {
		d.limit = min(d.limit, int64(configured))
	}
	d.limit -= min(reservedDescriptors, d.limit/4)
	return nil
}

// quota counts what a pod holds, in all and for each remote address.
type quota struct {
	mu          sync.Mutex
	held        int
	descriptors int
	byPeer      map[netip.Addr]int
}

// ticket is one unit of a quota. The pod's own connections have no peer.
type ticket struct {
	peer        netip.Addr
	descriptors int
}

func (q *quota) count() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.held
}

// take counts t, unless that would pass limit, the pod's share of the free
// descriptors, or the peer's share of what the pod has left.
func (q *quota) take(t ticket, limit, freeDescriptors int) (reached tunnel.Limit) {
	q.mu.Lock()
	defer q.mu.Unlock()
	room, descriptorRoom := limit-q.held, fairShare*freeDescriptors-q.descriptors
	switch {
	case room <= 0:
		return limitConnections
	case descriptorRoom <= 0:
		return limitDescriptors
	case q.byPeer[t.peer] >= fairShare*min(room, descriptorRoom):
		return limitPeer
	}
	q.change(t, 1)
	return ""
}

// add counts t whatever the limits, or with a negative sign gives it back.
func (q *quota) add(t ticket, sign int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.change(t, sign)
}

func (q *quota) change(t ticket, sign int) {
	q.held += sign
	q.descriptors += sign * t.descriptors
	if !t.peer.IsValid() {
		return
	}
	if q.byPeer == nil {
		q.byPeer = map[netip.Addr]int{}
	}
	q.byPeer[t.peer] += sign
	if q.byPeer[t.peer] == 0 {
		delete(q.byPeer, t.peer)
	}
}

type limitError tunnel.Limit

func (e limitError) Error() string { return "the limit " + string(e) + " was reached" }

// admit reports whether the pod may have another connection, and counts it.
func (pod *pod) admit(t ticket, c path) bool {
	p := pod.proxy
	free := int(p.descriptors.limit - p.descriptors.held.Load())
	reached := tunnel.LimitTotalBytes
	if !pod.account.Overdrawn() {
		reached = pod.open.take(t, p.config.Limits.Connections, free)
	}
	if reached != "" {
		p.metrics.reached(pod, reached)
		pod.turnAway(c, limitError(reached))
		return false
	}
	p.descriptors.held.Add(int64(t.descriptors))
	return true
}

// markBusy keeps a drain or a handover from taking the pod for empty until done
// is called. It is for work that holds no connection of its own.
func (pod *pod) markBusy() (done func()) {
	pod.open.add(ticket{}, 1)
	return func() { pod.open.add(ticket{}, -1) }
}

// keep counts a connection that exists already, and so cannot be refused.
func (pod *pod) keep(t ticket) {
	pod.open.add(t, 1)
	pod.proxy.descriptors.held.Add(int64(t.descriptors))
}

func (pod *pod) release(t ticket) {
	pod.open.add(t, -1)
	pod.proxy.descriptors.held.Add(int64(-t.descriptors))
}
