package telemetry

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

var from, to = netip.MustParseAddrPort("10.0.0.1:40000"), netip.MustParseAddrPort("10.0.0.2:15008")

func addPod(t testing.TB, store *mesh.Store, app string) *mesh.Workload {
	t.Helper()
	store.Update(func(tx *mesh.Tx) {
		if err := tx.PutWorkload("", &workload.Workload{
			Uid: app, Name: app + "-1", Namespace: "shop", ServiceAccount: app, WorkloadType: workload.WorkloadType_POD,
			WorkloadName: app, CanonicalName: app + "-app", CanonicalRevision: "v1", Locality: &workload.Locality{Zone: "z"},
		}); err != nil {
			t.Fatal(err)
		}
	})
	return store.Snapshot().Workload(app)
}

func call(source, destination *mesh.Workload) *Facts {
	return new(OutboundFacts(source, from, &mesh.Route{Protocol: mesh.HBONE, NextHop: to, Authority: "10.0.0.2:80", Workload: destination}))
}

type sample struct {
	labels map[string]string
	value  float64
}

// scrape reads the metrics with Prometheus's own parser.
func scrape(t testing.TB, traffic *Traffic) map[string][]sample {
	t.Helper()
	var text bytes.Buffer
	if err := traffic.WriteMetrics(&text); err != nil {
		t.Fatal(err)
	}
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(&text)
	if err != nil {
		t.Fatal(err)
	}
	samples := map[string][]sample{}
	for name, family := range families {
		for _, m := range family.Metric {
			s := sample{map[string]string{}, m.GetCounter().GetValue() + m.GetGauge().GetValue()}
			for _, label := range m.Label {
				s.labels[label.GetName()] = label.GetValue()
			}
			samples[name] = append(samples[name], s)
		}
	}
	return samples
}

func TestMetricsHaveIstiosNamesAndLabels(t *testing.T) {
	store := mesh.NewStore()
	logs, _ := capture(t, LogOptions{})
	traffic := NewTraffic(TrafficOptions{}, store, logs)
	f := call(addPod(t, store, "web"), addPod(t, store, "db"))
	f.Service = Service{Hostname: "db.example", Name: "quote\"d\n\\", Namespace: "shop"}
	open := traffic.Open(f)
	open.AddRequest(10)
	open.AddResponse(200)
	denied := traffic.Open(f)
	denied.Close(NoFlag, mesh.Verdict{}.Err())
	denied.Close(NoFlag, nil)

	labels := map[string]string{
		"reporter": "source", "request_protocol": "tcp", "connection_security_policy": "mutual_tls",
		"destination_service": "db.example", "destination_service_name": f.Service.Name, "destination_service_namespace": "shop",
	}
	for side, app := range map[string]string{"source_": "web", "destination_": "db"} {
		for name, value := range map[string]string{
			"workload": app, "workload_namespace": "shop", "canonical_service": app + "-app", "canonical_revision": "v1", "app": app + "-app",
			"version": "v1", "principal": "spiffe://cluster.local/ns/shop/sa/" + app, "cluster": "Kubernetes", "region": "unknown", "zone": "z",
		} {
			labels[side+name] = value
		}
	}
	got := scrape(t, traffic)
	for name, want := range map[string]struct {
		flag  string
		value float64
	}{
		"istio_tcp_connections_opened_total": {"-", 2}, "istio_tcp_received_bytes_total": {"-", 10}, "istio_tcp_sent_bytes_total": {"-", 200},
		"istio_tcp_connections_closed_total": {"DENY", 1}, "istio_tcp_connections_failed_total": {"DENY", 1},
	} {
		labels["response_flags"] = want.flag
		if s := got[name]; len(s) != 1 || s[0].value != want.value || !maps.Equal(s[0].labels, labels) {
			t.Errorf("%s = %v, want %v", name, s, want)
		}
	}
	if s := got["istio_tcp_sockets_open"]; s[0].value != 1 || s[1].value != 0 {
		t.Errorf("open: %v", s)
	}
}

func TestAccessLogLines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := mesh.NewStore()
		logs, written := capture(t, LogOptions{})
		traffic := NewTraffic(TrafficOptions{}, store, logs)
		web, db := addPod(t, store, "web"), addPod(t, store, "db")
		for _, f := range []Facts{
			*call(web, db),
			(&Arrival{From: from, To: to, Destination: db, Identity: "spiffe://far", Baggage: "service.name=far,k8s.namespace.name=east"}).Facts(),
			(&Arrival{From: from, To: to, Source: web, Destination: db}).Facts(),
		} {
			r := traffic.Open(&f)
			r.AddRequest(1)
			r.AddResponse(2)
			time.Sleep(12 * time.Millisecond)
			var err error
			if !f.MutualTLS {
				err = mesh.Verdict{}.Err()
			}
			r.Close(NoFlag, err)
		}
		traffic.Failed(&Facts{SourceAddr: from, DestinationAddr: to}, NoFlag, errors.New("no route"))

		want := strings.NewReplacer("|", "\t", "ID/", "spiffe://cluster.local/ns/shop/sa/").Replace(`TIME|info|access|connection complete|src.addr=10.0.0.1:40000 src.workload="web-1" src.namespace="shop" src.identity="ID/web" src.cluster="Kubernetes" dst.addr=10.0.0.2:15008 dst.hbone_addr=10.0.0.2:80 dst.workload="db-1" dst.namespace="shop" dst.identity="ID/db" dst.cluster="Kubernetes" direction="outbound" bytes_sent=1 bytes_recv=2 duration="12ms"
TIME|info|access|connection complete|src.addr=10.0.0.1:40000 src.workload="far" src.namespace="east" src.identity="spiffe://far" dst.addr=10.0.0.2:15008 dst.workload="db-1" dst.namespace="shop" dst.identity="ID/db" dst.cluster="Kubernetes" direction="inbound" bytes_sent=2 bytes_recv=1 duration="12ms"
TIME|error|access|connection complete|src.addr=10.0.0.1:40000 src.workload="web-1" src.namespace="shop" src.cluster="Kubernetes" dst.addr=10.0.0.2:15008 dst.workload="db-1" dst.namespace="shop" dst.cluster="Kubernetes" direction="inbound" bytes_sent=2 bytes_recv=1 duration="12ms" error="connection closed due to policy rejection: allow policies exist, but none allowed"
TIME|warn|access|connection failed|src.addr=10.0.0.1:40000 dst.addr=10.0.0.2:15008 direction="outbound" error="no route"
`)
		if got := written(); got != want {
			t.Errorf("got\n%swant\n%s", got, want)
		}
	})
}

func TestAConnectionMovesToAnotherProcessWithItsCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := mesh.NewStore()
		oldLogs, oldWritten := capture(t, LogOptions{})
		r := NewTraffic(TrafficOptions{}, store, oldLogs).Open(call(addPod(t, store, "web"), addPod(t, store, "db")))
		r.AddRequest(100)
		time.Sleep(time.Second)
		wire, err := json.Marshal(r.Save())
		r.Release()

		var saved Saved
		if err := errors.Join(err, json.Unmarshal(wire, &saved)); err != nil || saved.Facts != r.Save().Facts {
			t.Fatalf("%s: %v", wire, err)
		}
		logs, written := capture(t, LogOptions{JSON: true})
		traffic := NewTraffic(TrafficOptions{}, store, logs)
		r = traffic.Resume(&saved)
		r.AddRequest(5)
		r.Close(NoFlag, nil)

		if line := written(); !json.Valid([]byte(line)) || !strings.HasSuffix(line, `"bytes_sent":105,"bytes_recv":0,"duration":"1000ms"}`+"\n") || oldWritten() != "" {
			t.Errorf("logged %s", line)
		}
		if got := scrape(t, traffic); got["istio_tcp_received_bytes_total"][0].value != 5 || got["istio_tcp_connections_opened_total"][0].value != 0 {
			t.Errorf("counted twice: %v", got)
		}
	})
}

func TestSeriesExpireWithTheirWorkload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := mesh.NewStore()
		logs, _ := capture(t, LogOptions{Filter: "off"})
		traffic := NewTraffic(TrafficOptions{Retention: time.Minute}, store, logs)
		go func() { _ = traffic.Run(t.Context()) }()
		remove := func(w *mesh.Workload) { store.Update(func(tx *mesh.Tx) { tx.RemoveAddress(w.UID()) }) }
		web, slow := addPod(t, store, "web"), addPod(t, store, "slow")
		traffic.Open(call(web, nil)).Close(NoFlag, nil)
		open := traffic.Open(call(web, slow))
		remove(slow)

		for i := range 10_000 {
			job := addPod(t, store, fmt.Sprint("job", i))
			traffic.Open(call(job, web)).Close(NoFlag, nil)
			traffic.CountLookup(job, "example.com")
			remove(job)
			time.Sleep(time.Second)
		}
		got := scrape(t, traffic)
		for _, name := range []string{"istio_tcp_connections_opened_total", "istio_on_demand_dns_total"} {
			if n := len(got[name]); n < 59 || n > 75 {
				t.Errorf("%s has %d series, want about a minute's worth", name, n)
			}
		}
		time.Sleep(time.Hour)
		if got := scrape(t, traffic)["istio_tcp_connections_opened_total"]; len(got) != 2 {
			t.Errorf("want the live workload's series and the open connection's, got %v", got)
		}
		open.Close(NoFlag, nil)
		time.Sleep(2 * time.Minute)
		if got := scrape(t, traffic)["istio_tcp_connections_opened_total"]; len(got) != 1 {
			t.Errorf("want only the live workload's series, got %v", got)
		}
	})
}

func TestSeriesBeyondTheLimitAreCountedTogetherAndStillLogged(t *testing.T) {
	store := mesh.NewStore()
	logs, written := capture(t, LogOptions{})
	traffic := NewTraffic(TrafficOptions{MaxSeries: 2}, store, logs)
	for i := range 10 {
		traffic.Open(call(addPod(t, store, fmt.Sprint("job", i)), nil)).Close(NoFlag, nil)
	}
	got := map[string]float64{}
	for _, s := range scrape(t, traffic)["istio_tcp_connections_closed_total"] {
		got[s.labels["source_workload"]] = s.value
	}
	if !maps.Equal(got, map[string]float64{"job0": 1, "job1": 1, "overflow": 8}) || !strings.Contains(written(), `sa/job9"`) {
		t.Errorf("closed: %v", got)
	}
}

func TestAccessFilters(t *testing.T) {
	store := mesh.NewStore()
	f := call(addPod(t, store, "web"), addPod(t, store, "db"))
	for text, want := range map[string]bool{
		"": true, "error": false, "duration>1s": true, "duration>2s": false, "src.workload=web": false, "src.workload=web*": true,
		"direction=outbound dst.namespace!=shop": false, "error, dst.service= dst.identity!=spiffe://other/*": true,
	} {
		if filter, err := ParseAccessFilter(text); err != nil || filter.matches(f, false, 2*time.Second) != want {
			t.Errorf("%q: want %t, error %v", text, want, err)
		}
	}
	for _, bad := range []string{"errors", "direction", "colour=red", "duration>soon"} {
		if _, err := ParseAccessFilter(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}

	logs, written := capture(t, LogOptions{})
	onlyErrors, _ := ParseAccessFilter("error")
	traffic := NewTraffic(TrafficOptions{AccessFilter: onlyErrors}, store, logs)
	traffic.Open(f).Close(NoFlag, nil)
	traffic.Open(f).Close(TLSFailure, io.EOF)
	if got := written(); strings.Count(got, "\n") != 1 || !strings.Contains(got, `error="EOF"`) {
		t.Errorf("logged %s", got)
	}
}

func FuzzAnAlternativeOnlyWidensAnAccessFilter(f *testing.F) {
	for _, seed := range []string{"error", "duration>1s direction!=in*", "src.namespace=,", "!=*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if filter, err := ParseAccessFilter(text + ",error"); err == nil && !filter.matches(&Facts{}, true, 0) {
			t.Errorf("%q hides errors", text)
		}
	})
}

func BenchmarkLoggedConnection(b *testing.B) {
	store := mesh.NewStore()
	logs, _ := OpenLogs(io.Discard, LogOptions{})
	defer logs.Close()
	traffic := NewTraffic(TrafficOptions{}, store, logs)
	web, route := addPod(b, store, "web"), mesh.Route{Protocol: mesh.HBONE, NextHop: to, Authority: "10.0.0.2:80", Workload: addPod(b, store, "db")}
	b.ReportAllocs()
	for b.Loop() {
		f := OutboundFacts(web, from, &route)
		r := traffic.Open(&f)
		r.AddRequest(1)
		r.Close(NoFlag, nil)
	}
}

func TestCountersMoveWholeAndEachProcessKnowsWhatItHasOpen(t *testing.T) {
	store := mesh.NewStore()
	logs, _ := capture(t, LogOptions{})
	old, next := NewTraffic(TrafficOptions{}, store, logs), NewTraffic(TrafficOptions{}, store, logs)
	facts := call(addPod(t, store, "web"), addPod(t, store, "db"))
	check := func(when string, traffic *Traffic, want [4]float64) {
		t.Helper()
		var got [4]float64
		samples := scrape(t, traffic)
		for i, name := range []string{"connections_opened", "connections_closed", "connections_failed", "received_bytes"} {
			for _, s := range samples["istio_tcp_"+name+"_total"] {
				got[i] += s.value
			}
		}
		if got != want {
			t.Errorf("%s: opened, closed, failed and bytes are %v, want %v", when, got, want)
		}
	}
	old.Open(facts).Close(NoFlag, nil)
	old.Open(facts).Close(TLSFailure, errors.New("no certificate"))
	moving, staying := old.Open(facts), old.Open(facts)
	moving.AddRequest(100)

	next.Withhold(true)
	saved := moving.Save()
	moving.Release()
	old.CountGiven(saved.Labels)
	next.CountTaken(saved.Labels)
	moved := next.Resume(&saved)
	moved.AddRequest(5)
	check("in mid-handover, old", old, [4]float64{4, 3, 1, 100})
	check("in mid-handover, new", next, [4]float64{})

	next.AddTotals(old.TakeTotals())
	next.Withhold(false)
	check("afterwards, old", old, [4]float64{1, 0, 0, 0})
	check("afterwards, new", next, [4]float64{3, 2, 1, 105})

	staying.Close(NoFlag, nil)
	moved.Close(NoFlag, nil)
	check("at the end, old", old, [4]float64{1, 1, 0, 0})
	check("at the end, new", next, [4]float64{3, 3, 1, 105})
}
