package telemetry

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/internal/sys/logsink"
)

var timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z`)

// capture returns logs, and a function that closes them and returns what they wrote.
func capture(t testing.TB, opts LogOptions) (*Logs, func() string) {
	t.Helper()
	var out bytes.Buffer
	logs, err := OpenLogs(&out, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(logs.Close)
	return logs, func() string {
		logs.Close()
		<-logs.sink.Done()
		return timestamp.ReplaceAllString(out.String(), "TIME")
	}
}

func TestLogFormats(t *testing.T) {
	for opts, want := range map[LogOptions]string{
		{}:           "TIME\twarn\txds\tlost \"it\"\t" + `pod="a" try.count=2 try.error="one\ntwo"` + "\n",
		{JSON: true}: `{"level":"warn","time":"TIME","scope":"xds","message":"lost \"it\"","pod":"a","try.count":2,"try.error":"one\ntwo"}` + "\n",
	} {
		logs, written := capture(t, opts)
		logs.Logger("xds").With("pod", "a").WithGroup("try").Warn(`lost "it"`, "count", 2, "error", errors.New("one\ntwo"))
		if got := written(); got != want {
			t.Errorf("got  %q\nwant %q", got, want)
		}
	}
}

func TestTheFilterChangesForExistingLoggers(t *testing.T) {
	logs, _ := capture(t, LogOptions{Filter: "warn,ztunnel::xds=debug"})
	xds, proxy := logs.Logger("xds::client"), logs.Logger("proxy")
	for _, step := range []struct {
		reset, fails       bool
		directives, filter string
		xds, proxy         bool
	}{
		{filter: "xds=debug,warn", xds: true},
		{directives: "DEBUG, xds::client=off", filter: "xds=debug,xds::client=off,debug", proxy: true},
		{directives: "info,proxy=loud", fails: true, filter: "xds=debug,xds::client=off,debug", proxy: true},
		{reset: true, directives: "error", filter: "xds=debug,error", xds: true},
	} {
		if err := logs.ChangeFilter(step.reset, step.directives); (err != nil) != step.fails {
			t.Errorf("%q: %v", step.directives, err)
		}
		const debug = -4
		if logs.Filter() != step.filter || xds.Enabled(t.Context(), debug) != step.xds || proxy.Enabled(t.Context(), debug) != step.proxy {
			t.Errorf("after %q the filter is %q", step.directives, logs.Filter())
		}
	}
}

func TestAStuckReaderCostsLinesAndNeverBlocks(t *testing.T) {
	reader, writer := io.Pipe()
	logs, err := OpenLogs(writer, LogOptions{})
	if err != nil {
		t.Fatal(err)
	}
	const total = 200
	for range total {
		logs.Logger("proxy").Info(strings.Repeat("x", logsink.MaxPending/50))
	}
	go func() {
		logs.Close()
		<-logs.sink.Done()
		writer.Close()
	}()
	out, _ := io.ReadAll(reader)
	written, dropped := bytes.Count(out, []byte("\tinfo\tproxy\t")), int(logs.sink.Dropped())
	if dropped == 0 || written+dropped != total || !bytes.Contains(out, []byte("lines were dropped")) {
		t.Errorf("%d lines written and %d dropped, of %d", written, dropped, total)
	}
}

func FuzzTextStaysInsideItsField(f *testing.F) {
	for _, seed := range []string{"plain", "a\"b\\", "line\nbreak\r\x00\x1b[0m", "\xff\xfe", "é\u2028\u0085😀"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var back string
		quoted := append(appendEscaped([]byte{'"'}, text, true), '"')
		if err := json.Unmarshal(quoted, &back); err != nil || back != string([]rune(text)) {
			t.Errorf("%q became %s: %v", text, quoted, err)
		}
		if bare := appendEscaped(nil, text, false); bytes.ContainsAny(bare, "\n\r\t\x1b") {
			t.Errorf("%q became %q", text, bare)
		}
	})
}

func FuzzLogFilterSurvivesBeingPrinted(f *testing.F) {
	for _, seed := range []string{"info", "access=off,ztunnel::dns=trace", "=,=info", "ztunnel=warn", "ztunnel::=off"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		first, err := filter{}.with(text)
		if err != nil || len(first) == maxFilterScopes {
			return
		}
		if second, err := (filter{}).with(first.String()); err != nil || second.String() != first.String() {
			t.Errorf("%q printed as %q, then %q: %v", text, first, second, err)
		}
	})
}
