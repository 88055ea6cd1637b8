package explain

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/control/translate"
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
		fault          Fault
		want           Verdict
	}{
		{"web", "web", RulesBroken, Depends},
		{"web", "db", RulesBroken, Depends},
		{"web", "web", NotServed, Unreachable},
		{"old", "db", NotServed, Unreachable},
		{"old", "old", RulesBroken, Allow},
	} {
		w.Faults = map[string]Fault{"shop/" + c.faulty: c.fault}
		e, err := w.Explain(c.source, "db:80", "shop")
		expect.NoError(t, err)
		if e.Verdict != c.want {
			t.Errorf("%+v: the verdict is %s", c, e.Verdict)
		}
	}
}
