package redirect

// Both backends let a SYN that they would capture wait in a netfilter queue first. The proxy reads it there, reaches
// the server, and only then lets it go on to be captured. If it cannot reach the server, it sends the SYN through the
// chain again with a mark that says how to answer. With no reader on the queue, as under ztunnel, the SYN goes on at once.

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/wellknown"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// holdPriority is after the pod's own marking, by which the proxy routes its dial, and before any NAT.
const holdPriority = -110

func holdChains(c Config, f features) []nft.Chain {
	if f.queue == noQueue {
		return nil
	}
	hold := c.unlessLeaving(func(port uint16) nft.Rule {
		switch port {
		case OutboundPort:
			return f.queue.to(wellknown.OutboundQueue)
		case InboundPort:
			return f.queue.to(wellknown.InboundQueue)
		}
		return accept()
	})
	forwarded := f.queue.to(wellknown.ForwardQueue)
	if c.Leaving {
		forwarded = accept()
	}
	first := append(c.onlySYNs(), answers()...)
	return []nft.Chain{
		{Name: "hold_inbound", Hook: filter(prerouting, holdPriority), Rules: slices.Concat(first, inboundRules(c, f, hold, forwarded))},
		{Name: "hold_outbound", Hook: filter(output, holdPriority), Rules: slices.Concat(first, outboundRules(c, f, hold))},
	}
}

// answers refuse a SYN that the proxy has marked.
func answers() []nft.Rule {
	marked := func(mark uint32) nft.Rule { return meta(expr.MetaKeyMARK, expr.CmpOpEq, native32(mark)...) }
	icmp := func(code uint8) nft.Rule {
		return nft.Rule{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: code}}
	}
	return []nft.Rule{
		rule(marked(wellknown.RefuseMark), protocol(unix.IPPROTO_TCP), nft.Rule{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}),
		rule(marked(wellknown.HostUnreachableMark), icmp(unix.NFT_REJECT_ICMPX_HOST_UNREACH)),
		rule(marked(wellknown.NetworkUnreachableMark), icmp(unix.NFT_REJECT_ICMPX_NO_ROUTE)),
		rule(marked(wellknown.ProhibitedMark), icmp(unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED)),
	}
}

// to queues a packet. If nobody reads the queue, the packet leaves the chain as if accepted.
func (k queueKind) to(number uint16) nft.Rule {
	if k == nativeQueue {
		return nft.Rule{&expr.Queue{Num: number, Total: 1, Flag: expr.QueueFlagBypass}}
	}
	// struct xt_NFQ_info_v3, padded: the first queue, how many there are, and the flag for bypass.
	var info xt.Unknown
	for _, field := range []uint16{number, 1, 1, 0} {
		info = binary.NativeEndian.AppendUint16(info, field)
	}
	return nft.Rule{&expr.Target{Name: "NFQUEUE", Rev: 3, Info: &info}}
}

// Holds reports whether SYNs in ns, which r captures, wait until the proxy has reached their server. If they do not,
// connect() succeeds at once, and a failure shows as a reset.
func (r *Redirector) Holds(ns *netns.NS) (bool, error) {
	if r.features.queue == noQueue {
		return false, nil
	}
	var queues []byte
	err := ns.Do(func() (err error) {
		queues, err = os.ReadFile("/proc/thread-self/net/netfilter/nfnetlink_queue")
		return err
	})
	if err != nil && !os.IsNotExist(err) {
		return false, fmt.Errorf("list the netfilter queues of %s: %w", ns, err)
	}
	for line := range strings.Lines(string(queues)) {
		if strings.HasPrefix(strings.TrimSpace(line), strconv.Itoa(wellknown.OutboundQueue)+" ") {
			return true, nil
		}
	}
	return false, nil
}
