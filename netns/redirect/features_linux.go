package redirect

import (
	"errors"
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// features are what a kernel may have been built without, or may deny this process. Capture does without each.
type features struct {
	// queue holds a SYN, in one of two ways, and can reject it afterwards.
	queue queueKind
	// routing tells forwarded packets from those for the pod.
	routing bool
	// timeouts makes conntrack remember a half-closed connection.
	timeouts bool
	// socketMark knows the proxy's packets whatever the pod's own rules do to their mark.
	socketMark bool
	// entry shows the proxy's dials to the pod's own NAT as connections that arrive. It needs tc's mirred action.
	entry bool
	// sysctls says that this process can write a namespace's settings.
	sysctls bool
}

type queueKind int

const (
	noQueue      queueKind = iota
	nativeQueue            // nftables' own expression
	xtablesQueue           // the NFQUEUE target
)

var trialTableID = nft.TableID{Family: unix.NFPROTO_INET, Name: "ambientd_trial"}

// findFeatures offers the kernel each kind of rule, in chains that no packet goes through.
func findFeatures(ns *netns.NS) (f features, err error) {
	takes := func(point uint32, timeouts []nft.Timeouts, rules ...nft.Rule) bool {
		taken, failure := try(ns, nft.Table{ID: trialTableID, Timeouts: timeouts, Chains: []nft.Chain{{
			Name: "trial", Hook: nft.Hook{Type: "filter", Point: point}, Rules: append([]nft.Rule{accept()}, rules...),
		}}})
		err = errors.Join(err, failure)
		return taken
	}
	const in, out = unix.NF_INET_PRE_ROUTING, unix.NF_INET_LOCAL_OUT
	for _, kind := range []queueKind{nativeQueue, xtablesQueue} {
		if f.queue == noQueue && takes(in, nil, append(answers(), kind.to(0))...) {
			f.queue = kind
		}
	}
	f.routing = takes(in, nil, rule(fromBridge(), notLocal(destination)))
	f.timeouts = takes(in, []nft.Timeouts{halfClosed}, nft.Rule{halfClosed.Assign()})
	f.socketMark = takes(out, nil, nft.Rule{&expr.Socket{Key: expr.SocketKeyMark, Register: 1}})
	return f, err
}

// try reports whether the kernel takes a table, and leaves none behind.
func try(ns *netns.NS, table nft.Table) (bool, error) {
	// A refused transaction can leave replies in the socket.
	conn, err := nft.Dial(ns)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	var add, remove nft.Batch
	add.Create(table)
	if conn.Commit(&add) != nil {
		return false, nil
	}
	remove.DeleteTable(table.ID)
	if err := conn.Commit(&remove); err != nil {
		return false, fmt.Errorf("remove the table %s: %w", table.ID.Name, err)
	}
	return true, nil
}
