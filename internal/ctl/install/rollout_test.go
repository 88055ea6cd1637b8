package install

import (
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARolloutTellsSlowFromFailed(t *testing.T) {
	pod := func(version, status string) string {
		return `{metadata: {name: p, uid: p, creationTimestamp: "2026-01-01T10:00:00Z", labels: {version: ` + version +
			`}, ownerReferences: [{uid: set, controller: true}]}, spec: {nodeName: a}, status: {` + status + `}}`
	}
	waiting := func(reason string) string {
		return `containerStatuses: [{image: "mesh:typo", state: {waiting: {reason: ` + reason + `, message: not found}}}]`
	}
	event := func(of, reason, hour, message string) string {
		return `{involvedObject: {uid: ` + of + `}, reason: ` + reason + `, lastTimestamp: "2026-01-01T` + hour + `:00:00Z", message: ` + message + `}`
	}
	const (
		unschedulable = `conditions: [{type: PodScheduled, status: "False", reason: Unschedulable, message: Insufficient cpu}]`
		crashed       = `restartCount: 1, lastState: {terminated: {reason: Error, exitCode: 1, message: "starting\nunknown flag\n"}}`
	)
	for _, c := range []struct {
		pods, events string
		outlook      outlook
		want         string
	}{
		{pod("new", waiting("ContainerCreating")), event("p", "Pulling", "10", "Pulling image"), passing, "pod p on a is not ready: Pulling image"},
		{pod("new", waiting("ErrImagePull")), "", doubtful, "ErrImagePull not found"},
		{pod("new", "") + "," + pod("new", waiting("ImagePullBackOff")), "", hopeless, "cannot get the image mesh:typo"},
		{pod("old", waiting("ImagePullBackOff")), "", passing, "agents (0 of 2 updated)"},
		{pod("new", "containerStatuses: [{state: {waiting: {reason: CrashLoopBackOff}}, "+crashed+"}]"), "", hopeless, "keeps crashing (Error, status 1): unknown flag"},
		{pod("new", "containerStatuses: [{state: {running: {}}, "+crashed+"}]"), "", passing, "is not ready"},
		{pod("new", unschedulable), "", doubtful, "cannot be scheduled: Insufficient cpu"},
		{pod("new", unschedulable+", nominatedNodeName: a"), "", passing, "is not ready"},
		{pod("new", unschedulable), event("p", "TriggeredScaleUp", "10", "one more") + "," + event("p", "FailedScheduling", "11", "full"), passing, "one more"},
		{pod("new", "phase: Failed, message: Cannot enforce AppArmor"), "", doubtful, "refused by its node: Cannot enforce AppArmor"},
		{pod("old", ""), event("set", "FailedCreate", "11", "violates PodSecurity"), doubtful, "its pods are refused: violates PodSecurity"},
		{pod("old", ""), event("set", "FailedCreate", "09", "violates PodSecurity"), passing, "agents (0 of 2 updated)"},
	} {
		var pods []*corev1.Pod
		var events []*corev1.Event
		expect.NoError(t, errors.Join(yaml.UnmarshalStrict([]byte("["+c.pods+"]"), &pods), yaml.UnmarshalStrict([]byte("["+c.events+"]"), &events)))
		agents := workload{name: "agents", owner: &metav1.ObjectMeta{UID: "set"}, versionLabel: "version", version: "new", wanted: 2}
		if got := worstObstacle([]workload{agents}, pods, events); got.outlook != c.outlook || !strings.Contains(got.text, c.want) {
			t.Errorf("got %+v, want outlook %d and %q", got, c.outlook, c.want)
		}
	}
}

func TestADoubtfulObstacleFailsOnlyIfItLasts(t *testing.T) {
	var r Rollout
	now := time.Now()
	for i, step := range []struct {
		after   time.Duration
		outlook outlook
		fails   bool
	}{
		{0, passing, false}, {time.Hour, passing, false}, {0, doubtful, false}, {patience / 2, passing, false},
		{patience, doubtful, false}, {patience / 2, doubtful, false}, {patience / 2, doubtful, true}, {0, hopeless, true},
	} {
		now = now.Add(step.after)
		if _, err := r.judge(obstacle{step.outlook, "why"}, now); errors.As(err, new(live.Hopeless)) != step.fails {
			t.Errorf("step %d gave %v", i, err)
		}
	}
}
