package dns

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// A stub resolver waits five seconds, so a deferred answer must come sooner.
const upstreamTimeout, deferredTimeout = 5 * time.Second, 2 * time.Second

var errNoServer = errors.New("the query's server is not known, and the proxy has none of its own")

// upstreams returns the servers to try for a query that came from client to local.
func (a *Attachment) upstreams(q query, client, local netip.AddrPort) []netip.AddrPort {
	protocol := netns.UDP
	if q.tcp {
		protocol = netns.TCP
	}
	server, err := originalServer(a.pod.NS, uint8(protocol), client, local)
	if !server.IsValid() || server == local {
		// The eBPF backend uses no NAT, and keeps a record of its own.
		if recorded, missing := redirect.OriginalDNS(a.pod.NS, protocol, client, q.id()); missing == nil {
			server, err = recorded, nil
		}
	}
	if err != nil && a.ctx.Err() == nil {
		a.server.warn("cannot tell which DNS server the pod addressed, so using the proxy's own", a.String(), err)
	}
	if server.IsValid() && server != local {
		return []netip.AddrPort{server}
	}
	return slices.DeleteFunc(slices.Clone(a.server.opts.Fallback), func(s netip.AddrPort) bool { return s == local })
}

// dial starts to connect from inside the pod. The first write waits for the outcome.
func (a *Attachment) dial(kind int, server netip.AddrPort) (*os.File, error) {
	fd, err := markedSocket(a.pod.NS, kind, server, a.pod.Mark)
	if err != nil {
		return nil, err
	}
	if errno := sock.Connect(fd, server); errno != 0 && errno != unix.EINPROGRESS {
		unix.Close(fd)
		return nil, fmt.Errorf("connecting to %s: %w", server, errno)
	}
	return os.NewFile(uintptr(fd), server.String()), nil
}

// forwardedQuery is a query that the mesh did not answer.
type forwardedQuery struct {
	query
	mesh   verdict
	labels labels
	start  time.Time
}

// timeout is how long the query's server may take.
func (q forwardedQuery) timeout() time.Duration {
	if q.mesh.deferred {
		return deferredTimeout
	}
	return upstreamTimeout
}

// conclude returns what the pod gets, given its server's reply or nil.
func (a *Attachment) conclude(q forwardedQuery, server netip.AddrPort, reply []byte) []byte {
	var msg dns.Msg
	switch {
	case q.asksForAddress() && msg.Unpack(reply) == nil && msg.Rcode == dns.RcodeSuccess:
		a.learn(q, server, msg.Answer)
	case q.mesh.deferred:
		return q.mesh.reply
	case reply == nil:
		return q.failure()
	}
	return reply
}

// forwarded records how a forwarded query ended.
func (a *Attachment) forwarded(q forwardedQuery, err error) {
	m, l := a.server.metrics, q.labels[:]
	m.upstream.WithLabelValues(l...).Inc()
	m.duration.WithLabelValues(l...).Observe(time.Since(q.start).Seconds())
	if err != nil {
		m.failures.WithLabelValues(l...).Inc()
		a.log(q.query, "forwarding failed", err)
	} else {
		a.log(q.query, "forwarded", nil)
	}
}
