package traffic

import (
	"net/netip"
	"testing"

	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestOnlyAnOldConnectionThatHasEndedTakesAnothersName(t *testing.T) {
	outside := func(namespace, workload, name string, change func(*Seen)) Seen {
		f := Seen{Flow: flow.Flow{Key: flow.Key{
			Source: flow.End{Namespace: namespace, Workload: workload}, Destination: flow.End{Address: netip.MustParseAddr("203.0.113.1")},
			Outside: true, Name: name, Outcome: flow.Outcome{Verdict: flow.Allow},
		}}}
		change(&f)
		return f
	}
	plain, ended := func(*Seen) {}, func(f *Seen) { f.Old = true }
	pay, ads, nameless := outside("shop", "web", "pay.test", plain), outside("shop", "web", "ads.test", plain), outside("shop", "web", "", ended)
	for name, c := range map[string]struct {
		flows []Seen
		want  string
	}{
		"its workload's first":   {[]Seen{nameless, pay, outside("shop", "api", "www.test", plain)}, "pay.test"},
		"one of two":             {[]Seen{nameless, pay, ads}, "pay.test"},
		"in any order":           {[]Seen{nameless, ads, pay}, "pay.test"},
		"its namespace's":        {[]Seen{outside("shop", "batch", "", ended), pay}, "pay.test"},
		"not another namespace":  {[]Seen{outside("bank", "web", "", ended), pay}, ""},
		"not another port's":     {[]Seen{nameless, outside("shop", "web", "pay.test", func(f *Seen) { f.Port = 80 })}, ""},
		"not an unverified name": {[]Seen{nameless, outside("shop", "web", "pay.test", func(f *Seen) { f.Unverified = true })}, ""},
		"not a refused name":     {[]Seen{nameless, outside("shop", "web", "pay.test", func(f *Seen) { f.Verdict = flow.Deny })}, ""},
		"not while it is open":   {[]Seen{outside("shop", "web", "", func(f *Seen) { f.Old, f.Open = true, 1 }), pay}, ""},
		"not a new connection":   {[]Seen{outside("shop", "web", "", plain), pay}, ""},
		"not over its own":       {[]Seen{outside("shop", "web", "ads.test", ended), pay}, "ads.test"},
	} {
		expect.Equal(t, name, nameEnded(c.flows)[0].Name, c.want)
	}
}
