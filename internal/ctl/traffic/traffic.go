// Package traffic works out who talks to whom from the proxies' tables of flows, or for ztunnel from its metrics.
package traffic

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// Security says how a flow's connections were carried.
type Security string

// The kinds of flow.
const (
	MTLS      Security = "mTLS"
	Plaintext Security = "plaintext"
	Denied    Security = "denied"
	Failed    Security = "failed"
)

// Pair names a flow. Each end is NAMESPACE/WORKLOAD, a service's host or "unknown".
type Pair struct {
	Source      string   `json:"source"`
	Destination string   `json:"destination"`
	Security    Security `json:"security"`
}

// Flow is the traffic of one pair. Its counts cover all that the proxies remember.
type Flow struct {
	Pair
	Open        float64 `json:"open"`
	Connections float64 `json:"connections"`
	// BytesUp go from source to destination.
	BytesUp   float64 `json:"bytesUp"`
	BytesDown float64 `json:"bytesDown"`

	ConnectionRate float64 `json:"connectionsPerSecond"`
	UpRate         float64 `json:"bytesUpPerSecond"`
	DownRate       float64 `json:"bytesDownPerSecond"`
}

// Reading is what each proxy has counted. A proxy that has yet to inherit its predecessor's counts is left out.
type Reading map[string]map[report]Flow

// Read reads what every proxy knows of a namespace, or of all for "". It fails only if none answers.
func Read(ctx context.Context, mesh *live.Mesh, namespace string) (reading Reading, missing []error, err error) {
	record, err := ReadRecord(ctx, mesh, namespace, 0)
	if err != nil {
		return nil, nil, err
	}
	reading = Reading{}
	for _, node := range record.nodes {
		reading[node] = map[report]Flow{}
	}
	for _, f := range record.Flows {
		key := reportOf(f)
		sum := reading[f.Node][key]
		sum.Open += float64(f.Open)
		sum.Connections += float64(f.Connections)
		sum.BytesUp += float64(f.BytesUp)
		sum.BytesDown += float64(f.BytesDown)
		reading[f.Node][key] = sum
	}
	var others []live.Instance
	for _, gap := range record.Gaps {
		if gap.Unrecorded {
			others = append(others, gap.Proxy)
		} else {
			missing = append(missing, errors.New(gap.Why))
		}
	}
	for _, answer := range live.Ask(ctx, others, mesh.Metrics) {
		if answer.Err != nil {
			missing = append(missing, answer.Err)
		} else if answer.Value.Sum("ambientd_proxy_traffic_withheld") == 0 {
			reading[answer.Name] = tally(answer.Value)
		}
	}
	return reading, missing, nil
}

func reportOf(f Seen) report {
	r := report{Pair{"unknown", "unknown", Plaintext}, "source"}
	if f.Source.Workload != "" {
		r.Source = f.From()
	}
	if f.Destination.Workload != "" || f.Name != "" || f.Service != "" {
		r.Destination = f.To()
	}
	if f.Inbound {
		r.reporter = "destination"
	}
	switch {
	case f.Verdict == flow.Deny:
		r.Security = Denied
	case f.Verdict == flow.Failed:
		r.Security = Failed
	case f.MutualTLS:
		r.Security = MTLS
	}
	return r
}

type report struct {
	Pair
	reporter string
}

// Flows lists the flows in now, busiest first, with their rates since before.
// A namespace keeps those that have an end in it.
func Flows(before, now Reading, elapsed time.Duration, namespace string) []Flow {
	reports := map[report]Flow{}
	for proxy, counted := range now {
		earlier, compared := before[proxy]
		for key, f := range counted {
			sum := reports[key]
			sum.Pair = key.Pair
			sum.Open += max(f.Open, 0) // An older proxy counts no opening for a connection that it took over.
			sum.Connections += f.Connections
			sum.BytesUp += f.BytesUp
			sum.BytesDown += f.BytesDown
			if e := earlier[key]; compared {
				sum.ConnectionRate += max(f.Connections-e.Connections, 0) / elapsed.Seconds()
				sum.UpRate += max(f.BytesUp-e.BytesUp, 0) / elapsed.Seconds()
				sum.DownRate += max(f.BytesDown-e.BytesDown, 0) / elapsed.Seconds()
			}
			reports[key] = sum
		}
	}
	flows := map[Pair]Flow{}
	for key, f := range reports {
		// Both ends report a tunnel, and only the destination knows why it refused one.
		_, twice := reports[report{key.Pair, "destination"}]
		_, denied := reports[report{Pair{key.Source, key.Destination, Denied}, "destination"}]
		if key.reporter == "source" && (twice || denied && key.Security == Failed) {
			continue
		}
		if namespace == "" || strings.HasPrefix(key.Source, namespace+"/") || strings.HasPrefix(key.Destination, namespace+"/") {
			flows[key.Pair] = f
		}
	}
	sorted := slices.AppendSeq([]Flow{}, maps.Values(flows))
	slices.SortFunc(sorted, func(a, b Flow) int {
		return cmp.Or(cmp.Compare(b.UpRate+b.DownRate, a.UpRate+a.DownRate), cmp.Compare(a.Source, b.Source),
			cmp.Compare(a.Destination, b.Destination), cmp.Compare(a.Security, b.Security))
	})
	return sorted
}

// tally adds up one proxy's series. A connection is opened without flags and
// closed with them, so one that is refused moves from one flow to another.
func tally(metrics promtext.Metrics) map[report]Flow {
	flows := map[report]Flow{}
	for _, s := range metrics {
		key := report{Pair{end(s, "source"), end(s, "destination"), Plaintext}, s.Labels["reporter"]}
		if s.Labels["connection_security_policy"] == "mutual_tls" {
			key.Security = MTLS
		}
		f := flows[key]
		switch s.Name {
		case "istio_tcp_connections_opened_total":
			f.Open += s.Value
			f.Connections += s.Value
		case "istio_tcp_connections_closed_total":
			f.Open -= s.Value
			if flags := s.Labels["response_flags"]; flags != "-" {
				f.Connections -= s.Value
				refused := key
				refused.Security = Failed
				if flags == "DENY" {
					refused.Security = Denied
				}
				flows[refused] = Flow{Connections: flows[refused].Connections + s.Value}
			}
		case "istio_tcp_received_bytes_total":
			f.BytesUp += s.Value
		case "istio_tcp_sent_bytes_total":
			f.BytesDown += s.Value
		default:
			continue
		}
		flows[key] = f
	}
	maps.DeleteFunc(flows, func(_ report, f Flow) bool { return f.Connections <= 0 && f.BytesUp+f.BytesDown == 0 })
	return flows
}

func end(s promtext.Sample, side string) string {
	if name := s.Labels[side+"_workload"]; name != "" && name != "unknown" {
		return s.Labels[side+"_workload_namespace"] + "/" + name
	}
	return cmp.Or(s.Labels[side+"_service"], "unknown")
}
