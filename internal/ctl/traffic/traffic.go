// Package traffic works out who talks to whom from the proxies' metrics.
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

// Flow is the traffic of one pair. Its counts cover the life of the proxies.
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

// Reading is the metrics of each proxy, by its name.
type Reading map[string]promtext.Metrics

// Read reads every proxy. It fails only if none answers.
func Read(ctx context.Context, mesh *live.Mesh) (reading Reading, missing []error, err error) {
	parts, err := mesh.Parts(ctx)
	if err != nil {
		return nil, nil, err
	}
	reading = Reading{}
	for _, answer := range live.Ask(ctx, parts.Proxies, mesh.Metrics) {
		if answer.Err != nil {
			missing = append(missing, answer.Err)
		} else {
			reading[answer.Name] = answer.Value
		}
	}
	if len(reading) == 0 {
		return nil, nil, errors.Join(errors.New(`no proxy answers: see "ambientctl doctor"`), errors.Join(missing...))
	}
	return reading, missing, nil
}

type report struct {
	Pair
	reporter string
}

// Flows lists the flows in now, busiest first, with their rates since before.
// A namespace keeps those that have an end in it.
func Flows(before, now Reading, elapsed time.Duration, namespace string) []Flow {
	reports := map[report]Flow{}
	for proxy, metrics := range now {
		old, compared := before[proxy]
		// A new proxy's counters start at its predecessor's, which is no traffic.
		compared = compared && old.Sum("ambientd_proxy_traffic_withheld") == 0
		earlier := tally(old)
		for key, f := range tally(metrics) {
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
