package cli

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/ambientd/ambientd/internal/ctl/suggest"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/flow"
)

func printRecord(p *printer, flows []traffic.Seen, pods bool, namespace string) {
	switch {
	case len(flows) > 0:
		p.table(flowRows(p, flows, pods)...)
	case namespace == "":
		p.linef("No flows.")
	default:
		p.linef("No flows in namespace %s. -A covers every namespace.", namespace)
	}
}

func printReplay(p *printer, replay *suggest.Replay, pods bool) {
	for _, f := range traffic.ByWorkload(replay.Unjudged) {
		p.linef("%s %s to %s:%d, since it turns on a workload of which no pod is left", p.warn("Not judged:"), f.From(), f.To(), f.Port)
	}
	if len(replay.Breaks) == 0 {
		p.linef("%s Flows replayed: %d.", p.good("Nothing would break."), replay.Replayed)
		return
	}
	p.table(flowRows(p, replay.Breaks, pods)...)
	p.linef("%s %d of %d flows.", p.bad("Would break:"), len(replay.Breaks), replay.Replayed)
}

// flowRows begins with the header.
func flowRows(p *printer, flows []traffic.Seen, pods bool) [][]string {
	if !pods {
		flows = traffic.ByWorkload(flows)
	}
	age := func(t time.Time) string { return duration.ShortHumanDuration(max(time.Since(t), 0)) }
	rows := [][]string{strings.Fields("SOURCE ACCOUNT DESTINATION PORT SECURITY VERDICT OPEN TOTAL UP DOWN FIRST LAST WHY")}
	for _, f := range flows {
		from, to, account, security := f.From(), f.To(), "-", p.warn("plaintext")
		if pods {
			from, to = withAddress(from, f.Source), withAddress(to, f.Destination)
		}
		up, down := byteCount(float64(f.BytesUp)), byteCount(float64(f.BytesDown))
		switch {
		case f.MutualTLS:
			account, security = mesh.AccountOf(f.Source.Identity).Name, p.good("mTLS")
		case f.Old:
			security, up, down = p.warn("old"), "-", "-"
		}
		verdict, why := p.bad(string(f.Verdict)), cause(f.Outcome)
		if f.WouldDeny() {
			verdict, why = p.warn(traffic.WouldDeny), cause(f.DryRun)
		} else if f.Verdict == flow.Allow {
			verdict = p.good(string(f.Verdict))
		}
		rows = append(rows, []string{
			from, account, to, fmt.Sprint(f.Port), security, verdict, fmt.Sprint(f.Open), fmt.Sprint(f.Connections), up, down, age(f.First), age(f.Last), why,
		})
	}
	return rows
}

func withAddress(name string, end flow.End) string {
	if end.Pod != "" {
		name = end.Namespace + "/" + end.Pod
	}
	if address := end.Address.String(); name != address && end.Address.IsValid() {
		return name + "@" + address
	}
	return name
}

// cause does not show the names that control makes up for PeerAuthentications.
func cause(o flow.Outcome) string {
	switch {
	case strings.Contains(o.Policy, "converted_"):
		return cmp.Or(strings.TrimSuffix(o.Reason, "explicitly denied by: "+o.Policy), "STRICT mode refuses plaintext")
	case o.Policy != "" && !strings.Contains(o.Reason, o.Policy):
		return strings.TrimPrefix(o.Reason+": "+o.Policy, ": ")
	}
	return o.Reason
}
