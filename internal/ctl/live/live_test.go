package live

import (
	"strings"
	"testing"
)

func TestTheInstanceThatServesANode(t *testing.T) {
	var names []string
	for _, in := range Serving([]Instance{
		{Part: Proxy, Node: "a", Name: "starting"}, {Part: Proxy, Node: "a", Name: "ready", Ready: true},
		{Part: Proxy, Node: "b", Name: "newer", Istio: true, Ready: true}, {Part: Proxy, Node: "b", Name: "older", Ready: true},
		{Part: Agent, Node: "c", Name: "sidecars", Istio: true, Ready: true}, {Part: Agent, Node: "c", Name: "ours"},
		{Part: Agent, Node: "d", Name: "ours"}, {Part: Agent, Node: "d", Name: "sidecars", Istio: true, Ready: true},
	}) {
		names = append(names, in.Name)
	}
	if got, want := strings.Join(names, " "), "ready newer ours ours"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestALogKeepsItsLastWholeLines(t *testing.T) {
	long := strings.Repeat("x", maxLogBytes)
	for text, want := range map[string]string{
		"a\nb": "a\nb", long + "\nend\n": "end\n", long + "x": "",
		"first\n" + strings.Repeat("x\n", maxLogLines): strings.Repeat("x\n", maxLogLines),
	} {
		if got := string(lastLines([]byte(text))); got != want {
			t.Errorf("%.20q: got %.20q, want %.20q", text, got, want)
		}
	}
}
