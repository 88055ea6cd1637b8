package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
)

// Print writes the report as a table for people, followed by every problem.
func (n *Node) Print(w io.Writer) error {
	var text strings.Builder
	readiness := "ready"
	if !n.Ready {
		readiness = "not ready"
	}
	fmt.Fprintf(&text, "Node %s: %s, backend %s, repair mode %s, proxies connected: %d\n",
		n.Name, readiness, n.Backend, n.RepairMode, n.Proxies)
	for _, problem := range n.Problems {
		fmt.Fprintf(&text, "  %s\n", problem)
	}

	if slices.ContainsFunc(n.Pods, func(p Pod) bool { return p.EarlyConnect }) {
		text.WriteString("  SYNs are not held: connect() succeeds before the server is reached. That needs ambientd's proxy and a kernel with nfnetlink_queue.\n")
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nPOD\tSTATE\tREASON\tANNOTATION\tRULES\tBACKEND\tLISTENING\tPLAINTEXT")
	var problems strings.Builder
	for _, pod := range n.Pods {
		name, listening := pod.Namespace+"/"+pod.Name, "no"
		if pod.Listening {
			listening = "yes"
		}
		annotation := cmp.Or(pod.Annotation, "-")
		if pod.Annotation != "" && annotation != Enabled && annotation != Pending {
			annotation = fmt.Sprintf("%.20q", annotation)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d\n", name, pod.State, cmp.Or(pod.Membership.Reason, "-"),
			annotation, pod.Rules, cmp.Or(pod.Backend, "-"), listening, pod.PlaintextConnections)
		for _, problem := range pod.Problems {
			fmt.Fprintf(&problems, "%s: %s\n", name, problem)
		}
	}
	if err := table.Flush(); err != nil {
		return err
	}
	if problems.Len() > 0 {
		text.WriteString("\n" + problems.String())
	}
	_, err := io.WriteString(w, text.String())
	return err
}
