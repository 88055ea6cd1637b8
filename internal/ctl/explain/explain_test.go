package explain

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/sys/probe"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAFaultAtACapturedEndChangesTheVerdict(t *testing.T) {
	pod := func(name, mode string) *corev1.Pod {
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: map[string]string{membership.ModeLabel: mode}}}
	}
	w, err := NewWorld(translate.Options{}, Assume(translate.Options{}, []metav1.Object{
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}},
		pod("web", membership.ModeAmbient), pod("db", membership.ModeAmbient), pod("old", membership.ModeNone),
	}))
	expect.NoError(t, err)
	for _, c := range []struct {
		source, faulty string
		fault          health.Code
		want           Verdict
	}{
		{"web", "web", health.RulesMissing, Depends},
		{"web", "db", health.RulesDiffer, Depends},
		{"web", "web", health.NotServed, Unreachable},
		{"old", "db", health.NotServed, Unreachable},
		{"old", "old", health.RulesMissing, Allow},
	} {
		w.Faults = map[string]health.Code{"shop/" + c.faulty: c.fault}
		e, err := w.Explain(c.source, "db:80", "shop")
		expect.NoError(t, err)
		if e.Verdict != c.want {
			t.Errorf("%+v: the verdict is %s", c, e.Verdict)
		}
	}
}

func TestAnOutcomeIsObjectedToIfItMissesTheExpectationOrTheProbe(t *testing.T) {
	open, closed := &probe.Result{Open: true}, &probe.Result{}
	blocked := []Path{{Hops: []Hop{{NetworkPolicy: "a policy blocks it"}}}}
	for _, c := range []struct {
		e        Explanation
		expected Verdict
		want     string
	}{
		{Explanation{Verdict: Allow, Probe: open}, Allow, ""},
		{Explanation{Verdict: Deny, Probe: closed}, Deny, ""},
		{Explanation{Verdict: Depends, Probe: open}, "", ""},
		{Explanation{Verdict: Depends}, Deny, "expected deny, but the verdict is depends"},
		{Explanation{Verdict: Deny, Probe: open}, "", "the probe was not refused"},
		{Explanation{Verdict: Unreachable, Probe: open}, "", "the probe was not refused"},
		{Explanation{Verdict: Allow, Probe: closed}, "", "the mesh should allow it, but the probe failed"},
		{Explanation{Verdict: Allow, Paths: blocked}, "", ""},
		{Explanation{Verdict: Allow, Paths: blocked, Probe: open}, Allow, ""},
		{Explanation{Verdict: Allow, Paths: blocked}, Allow, "the mesh allows it, but a policy blocks it"},
		{Explanation{Verdict: Allow, Paths: blocked, Probe: closed}, "", "the mesh allows it, but a policy blocks it"},
	} {
		got, _, _ := strings.Cut(c.e.Objection(c.expected), ":")
		expect.Equal(t, "the objection", got, c.want)
	}
}
