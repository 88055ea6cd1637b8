package status_test

import (
	"os"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
)

func ExampleNode_Print() {
	node := status.Node{Name: "node-1", Ready: true, Backend: "nftables", RepairMode: "repair", Proxies: 1}
	node.Pods = []status.Pod{{
		Namespace: "shop", Name: "db", State: status.StateFailed, Rules: status.RulesAbsent,
		Membership: membership.Decision{Member: true, Reason: membership.Selected},
		Problems:   []string{"the application listens on port 15001"},
	}, {
		Namespace: "shop", Name: "web", State: status.StateEnrolled, Rules: status.RulesCorrect,
		Membership: membership.Decision{Member: true, Reason: membership.Selected},
		Annotation: status.Enabled, Backend: "nftables", Listening: true, PlaintextConnections: 2,
	}}
	_ = node.Print(os.Stdout)
	// Output:
	// Node node-1: ready, backend nftables, repair mode repair, proxies connected: 1
	//
	// POD       STATE     REASON    ANNOTATION  RULES    BACKEND   LISTENING  PLAINTEXT
	// shop/db   Failed    Selected  -           Absent   -         no         0
	// shop/web  Enrolled  Selected  enabled     Correct  nftables  yes        2
	//
	// shop/db: the application listens on port 15001
}
