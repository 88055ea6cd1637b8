package traffic

import (
	"encoding/xml"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/sys/promtext"
)

// page is what one end reports of tunnels from shop/web to shop/db.
func page(reporter string, opened, closed, denied, up, down int) map[report]Flow {
	labels := `{reporter="` + reporter + `",source_workload="web",source_workload_namespace="shop",destination_workload="db",` +
		`destination_workload_namespace="shop",connection_security_policy="mutual_tls",response_flags="%s"}`
	plain, deny := fmt.Sprintf(labels, "-"), fmt.Sprintf(labels, map[string]string{"source": "CONNECT", "destination": "DENY"}[reporter])
	return tally(promtext.Parse(fmt.Sprintf(`istio_tcp_connections_opened_total%[1]s %[3]d
istio_tcp_connections_closed_total%[1]s %[4]d
istio_tcp_connections_closed_total%[2]s %[5]d
istio_tcp_received_bytes_total%[1]s %[6]d
istio_tcp_sent_bytes_total%[1]s %[7]d
`, plain, deny, opened, closed, denied, up, down)))
}

func TestRatesCoverTheTimeBetweenTwoReadings(t *testing.T) {
	before := Reading{"a": page("source", 10, 8, 0, 1000, 100), "b": page("destination", 10, 8, 0, 1000, 100)}
	mtls, denied := Pair{"shop/web", "shop/db", MTLS}, Pair{"shop/web", "shop/db", Denied}
	for name, c := range map[string]struct {
		now  Reading
		want []Flow
	}{
		"both ends count once": {
			Reading{"a": page("source", 20, 13, 4, 5000, 300), "b": page("destination", 20, 13, 4, 5000, 300)},
			[]Flow{{mtls, 3, 16, 5000, 300, 3, 2000, 100}, {Pair: denied, Connections: 4, ConnectionRate: 2}},
		},
		"a restart is no negative rate": {Reading{"b": page("destination", 1, 0, 0, 10, 10)}, []Flow{{mtls, 1, 1, 10, 10, 0, 0, 0}}},
		"a new proxy's past is no rate": {Reading{"c": page("destination", 90, 90, 0, 9000, 0)}, []Flow{{mtls, 0, 90, 9000, 0, 0, 0, 0}}},
	} {
		if got := Flows(before, c.now, 2*time.Second, "shop"); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestAnyGraphIsDrawnWithEachWorkloadOnceAndNothingOverlapping(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		name := func() string { return fmt.Sprint("ns/<&", random.IntN(8), ">") }
		var flows []Flow
		for range seed {
			flows = append(flows, Flow{Pair: Pair{name(), name(), MTLS}})
		}
		columns, _ := layOut(flows)
		for _, column := range columns {
			for i := 1; i < len(column); i++ {
				if a, b := column[i-1], column[i]; b.y-a.y < (a.height+b.height)/2-0.001 {
					t.Errorf("seed %d: %+v overlaps %+v", seed, a, b)
				}
			}
		}
		text := SVG(flows)
		var svg struct {
			Names []string `xml:"text"`
			Edges []string `xml:"g>title"`
		}
		if err := xml.Unmarshal([]byte(text), &svg); err != nil || len(svg.Edges) != len(flows) || strings.Contains(text, "NaN") || strings.Contains(text, "%!") {
			t.Fatalf("seed %d: %v in:\n%s", seed, err, text)
		}
		names := slices.Sorted(slices.Values(slices.DeleteFunc(svg.Names, func(s string) bool { return s == "ns" })))
		if len(slices.Compact(slices.Clone(names))) != len(names) {
			t.Errorf("seed %d: a workload is drawn twice: %v", seed, names)
		}
	}
}
