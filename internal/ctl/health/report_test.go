package health

import (
	"errors"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/agent/podcapture"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// small is a mesh of one node and one enrolled pod, with a handle on each thing that a case may break.
type small struct {
	Facts
	reports []translate.Report

	object  *corev1.Pod
	agent   *live.Answer[*status.Node]
	seen    *status.Pod
	proxy   *live.Answer[dump.Local]
	cert    *dump.Identity
	control *live.Answer[[]live.Subscriber]
}

func judged(change func(*small)) (*small, *Report) {
	now := time.Now()
	ready := func(part live.Part) live.Instance {
		return live.Instance{Part: part, Name: string(part), Node: "a", Running: true, Ready: true}
	}
	m := &small{Facts: Facts{
		Now: now, Namespaces: map[string]*corev1.Namespace{"shop": {}},
		Pods: []*corev1.Pod{{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: "shop", Name: "web",
				Labels: map[string]string{membership.ModeLabel: membership.ModeAmbient}, Annotations: map[string]string{status.Annotation: status.Enabled},
			},
			Spec: corev1.PodSpec{NodeName: "a"}, Status: corev1.PodStatus{PodIP: "10.0.0.1"},
		}},
		Agents: []live.Answer[*status.Node]{{Instance: ready(live.Agent), Value: &status.Node{Pods: []status.Pod{{
			Namespace: "shop", Name: "web", Membership: membership.Decision{Member: true},
			State: status.StateEnrolled, Netns: "net:[1]", Rules: status.RulesCorrect, Listening: true,
		}}}}},
		Proxies: []live.Answer[dump.Local]{{Instance: ready(live.Proxy), Value: dump.Local{
			Pods: map[string]dump.Pod{"uid": {Info: dump.PodInfo{Namespace: "shop", Name: "web"}}},
			Certificates: []dump.Identity{{
				Identity: "spiffe://cluster.local/ns/shop/sa/default", State: dump.Available, CertChain: []dump.Certificate{{NotAfter: now.Add(time.Hour)}},
			}},
		}}},
		Subscribers: []live.Answer[[]live.Subscriber]{{Instance: ready(live.Control), Value: []live.Subscriber{{Node: "a"}}}},
	}}
	m.object, m.agent, m.proxy, m.control = m.Pods[0], &m.Agents[0], &m.Proxies[0], &m.Subscribers[0]
	m.seen, m.cert = &m.agent.Value.Pods[0], &m.proxy.Value.Certificates[0]
	change(m)
	m.Parts = live.Parts{Agents: instances(m.Agents), Proxies: instances(m.Proxies), Controls: instances(m.Subscribers)}
	m.Memberships = live.MembershipsOf(m.Agents)
	r := m.Judge()
	r.AddReports(m.reports, Scope{})
	return m, r
}

func instances[T any](answers []live.Answer[T]) (all []live.Instance) {
	for _, answer := range answers {
		all = append(all, answer.Instance)
	}
	return all
}

func stop[T any](answer *live.Answer[T]) {
	var none T
	answer.Running, answer.Ready, answer.Value, answer.Err = false, false, none, errors.New("it is not running")
}

func (m *small) istioCNI() { m.agent.Istio, m.agent.Value, m.agent.Err = true, nil, live.ErrIstio }

func (m *small) uncapture() {
	m.object.Annotations, m.proxy.Value.Pods = nil, nil
	m.seen.State, m.seen.Rules, m.seen.Listening = status.StateFailed, status.RulesAbsent, false
}

func (m *small) fault(code status.Code, message string) {
	m.seen.Faults, m.seen.Problems = []status.Fault{{Code: code, Message: message}}, []string{message}
}

type codes = []Code

var cases = []struct {
	name               string
	change             func(*small)
	problems, warnings codes
	// doctor is the mark of what doctor's mesh check makes of it, and capture is what explain is told.
	doctor  string
	capture Code
}{
	{name: "all is well", change: func(*small) {}},
	{name: "istio-cni reports nothing", change: (*small).istioCNI},
	{name: "nothing runs", change: func(m *small) { m.Agents, m.Proxies, m.Subscribers, m.Pods = nil, nil, nil, nil }, problems: codes{NotInstalled}},
	{name: "labels precede the install", change: func(m *small) { m.Agents, m.Proxies, m.Subscribers, m.object.Annotations = nil, nil, nil, nil }, problems: codes{NotInstalled, NoAgent}},
	{name: "one node has no agent", change: func(m *small) { m.agent.Node = "b" }, problems: codes{PartMissing, PartMissing, NoAgent}, doctor: "FAULT"},
	{name: "the agent is down", change: func(m *small) { stop(m.agent) }, problems: codes{AgentDown}},
	{name: "the agent is silent", change: func(m *small) { m.agent.Err = errors.New("forbidden") }, problems: codes{AgentSilent}},
	{name: "the node cannot enrol", change: func(m *small) { m.agent.Value.Problems = []string{"no primary CNI"} }, problems: codes{AgentCannotEnroll}},
	{name: "the agent starts", change: func(m *small) { m.agent.Ready = false }, problems: codes{AgentNotReady}},
	{name: "the proxy is down", change: func(m *small) { stop(m.proxy); m.seen.Listening = false }, problems: codes{ProxyDown, NotServed}, doctor: "warn", capture: NotServed},
	{name: "the proxy is down beside istio-cni", change: func(m *small) { stop(m.proxy); m.istioCNI() }, problems: codes{ProxyDown, NotServed}, doctor: "warn", capture: NotServed},
	{name: "the proxy is silent", change: func(m *small) { m.proxy.Err = errors.New("forbidden") }, problems: codes{ProxySilent}},
	{name: "the proxy starts", change: func(m *small) { m.proxy.Ready = false }, problems: codes{ProxyNotReady}},
	{name: "a newer proxy has yet to take over", change: func(m *small) {
		m.Proxies = []live.Answer[dump.Local]{{Instance: live.Instance{Part: live.Proxy, Node: "a", Running: true}}, *m.proxy}
	}},
	{name: "the proxy is not subscribed", change: func(m *small) { m.control.Value = nil }, problems: codes{ProxyDisconnected}, doctor: "warn"},
	{name: "the proxy has lost the agent", change: func(m *small) { m.proxy.Value.Disconnected.Agent = true }, problems: codes{ProxyWithoutAgent}, doctor: "warn"},
	{name: "the proxy outlasts the agent", change: func(m *small) { stop(m.agent); m.proxy.Value.Disconnected.Agent = true }, problems: codes{AgentDown}},
	{name: "the proxy has lost istiod", change: func(m *small) {
		m.control.Value, m.control.Err, m.proxy.Value.Disconnected.Control = nil, live.ErrIstio, true
	}, problems: codes{ProxyDisconnected}, doctor: "warn"},
	{name: "istiod lists no subscribers", change: func(m *small) { m.control.Value, m.control.Err = nil, live.ErrIstio }},
	{name: "the proxy refused a policy", change: func(m *small) { m.control.Value[0].Policies.Refusal = "bad" }, problems: codes{ConfigRefused}, doctor: "FAULT"},
	{name: "control is down", change: func(m *small) { stop(m.control) }, problems: codes{ControlDown}},
	{name: "control has no pod", change: func(m *small) { m.Subscribers, m.ControlInstalled = nil, true }, problems: codes{ControlDown}, doctor: "FAULT"},
	{name: "one replica starts", change: func(m *small) { m.Subscribers = append(m.Subscribers, live.Answer[[]live.Subscriber]{}) }, warnings: codes{ControlNotReady}},
	{name: "control is elsewhere", change: func(m *small) { m.Subscribers = nil }, warnings: codes{ControlElsewhere}, doctor: "warn"},
	{name: "a manifest is broken", change: func(m *small) { m.Manifests = []error{errors.New("line 1")} }, problems: codes{ManifestBroken}},
	{name: "a policy is cut down", change: func(m *small) {
		m.reports = []translate.Report{{Object: m.object, Problem: "needs a waypoint"}, {Object: m.object}}
	}, warnings: codes{NotAsWritten}},

	{name: "the pod has not left", change: func(m *small) { m.seen.Membership.Member = false }, problems: codes{StillCaptured}, doctor: "warn"},
	{name: "the pod has left", change: func(m *small) { m.uncapture(); m.seen.Membership.Member = false }},
	{name: "the pod's open connections are finishing", change: func(m *small) {
		m.object.Annotations, m.seen.Membership.Member, m.seen.State = nil, false, status.StateLeaving
	}},
	{name: "the pod is leaving, and still annotated", change: func(m *small) {
		m.seen.Membership.Member, m.seen.State = false, status.StateLeaving
	}, problems: codes{StillCaptured}, doctor: "warn"},
	{name: "SYNs are not held", change: func(m *small) { m.seen.EarlyConnect = true }, warnings: codes{EarlyConnect}},
	{name: "legacy rules hold the pod", change: func(m *small) {
		m.uncapture()
		m.seen.Membership.Member, m.seen.NeedsRestart, m.seen.Listening = false, true, true
	}, problems: codes{StillCaptured}, doctor: "warn"},
	{name: "the pod has no network yet", change: func(m *small) { m.uncapture(); m.object.Status.PodIP = "" }},
	{name: "the pod has finished", change: func(m *small) { m.uncapture(); m.object.Status.Phase = corev1.PodSucceeded }},
	{name: "the rules are gone", change: func(m *small) { m.seen.Rules = status.RulesAbsent }, problems: codes{RulesMissing}, doctor: "FAULT", capture: RulesMissing},
	{name: "the rules are changed", change: func(m *small) { m.seen.Rules = status.RulesDiffer }, problems: codes{RulesDiffer}, doctor: "FAULT", capture: RulesDiffer},
	{name: "a port is taken, in any words", change: func(m *small) { m.uncapture(); m.fault(status.PortTaken, "no") }, problems: codes{PortTaken}, doctor: "FAULT"},
	{name: "words make no port clash", change: func(m *small) { m.uncapture(); m.fault(status.Unwritable, "already in use") }, problems: codes{NotEnrolled}, doctor: "warn"},
	{name: "the pod is not annotated", change: func(m *small) { m.object.Annotations = nil }, problems: codes{NotEnrolled}, doctor: "warn"},
	{name: "the agent has failed with the pod", change: func(m *small) { m.seen.State = status.StateFailed }, problems: codes{NotEnrolled}, doctor: "warn"},
	{name: "the pod is pending", change: func(m *small) { m.object.Annotations[status.Annotation] = status.Pending }, problems: codes{NotServed}, doctor: "warn", capture: NotServed},
	{name: "the kernel shows no listeners", change: func(m *small) { m.seen.Listening = false }, problems: codes{NotServed}, doctor: "warn", capture: NotServed},
	{name: "the kernel could not be read", change: func(m *small) {
		m.seen.Rules, m.seen.Listening = status.RulesUnknown, false
		m.fault(status.Unreadable, "too many open files")
	}, warnings: codes{AgentWarning}},
	{name: "the certificate is refused", change: func(m *small) { m.cert.State = dump.Unavailable + "denied" }, problems: codes{NoCertificate}},
	{name: "the certificate is on its way", change: func(m *small) { m.cert.State = dump.Initializing }, problems: codes{NoCertificate}},
	{name: "the certificate has expired", change: func(m *small) { m.Now = m.Now.Add(2 * time.Hour) }, problems: codes{NoCertificate}},
	{name: "our proxy has asked for none", change: func(m *small) { m.cert.Identity = "other" }, problems: codes{NoCertificate}},
	{name: "ztunnel has asked for none", change: func(m *small) { m.cert.Identity, m.proxy.Istio = "other", true }},
	{name: "a labelled pod has its own kernel", change: func(m *small) {
		m.uncapture()
		m.seen.Membership = membership.Decision{Reason: membership.OwnKernel}
	}, warnings: codes{NotEnrolled}, doctor: "warn"},
	{name: "an annotation is ignored", change: func(m *small) { m.fault(status.IncompleteCapture, "bad port") }, warnings: codes{AgentWarning}},
	{name: "a port is excluded", change: func(m *small) { m.object.Annotations[podcapture.ExcludeInboundPortsAnnotation] = "5432" }, warnings: codes{Excluded}},
	{name: "a connection predates enrolment", change: func(m *small) { m.seen.Plaintext = make([]status.Connection, 1) }, warnings: codes{Plaintext}},
}

func TestEachFaultGetsItsCodeInEveryCommand(t *testing.T) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			m, r := judged(c.change)
			found := map[Severity]codes{}
			for _, f := range r.Findings {
				found[f.Severity] = append(found[f.Severity], f.Code)
				if f.Subject == "" || f.Cause == "" || f.Remedy == "" {
					t.Errorf("%+v is incomplete", f)
				}
			}
			if !slices.Equal(found[Problem], c.problems) || !slices.Equal(found[Warning], c.warnings) {
				t.Errorf("got %+v, want the problems %v and the warnings %v", r.Findings, c.problems, c.warnings)
			}
			expect.Equal(t, "healthy", r.Healthy, c.problems == nil)
			expect.Equal(t, "for explain", m.CaptureFaults(map[string]bool{"a": true})["shop/web"], c.capture)

			checks := Examine(&m.Facts)
			mesh := checks[slices.IndexFunc(checks, func(c Check) bool { return c.Name == "mesh" })]
			var marks []string
			for _, advice := range mesh.Findings {
				marks = append(marks, mark(advice))
			}
			expect.Equal(t, "for doctor", strings.Join(marks, " "), c.doctor)
		})
	}
}

func TestEveryCodeHasACase(t *testing.T) {
	var tested codes
	for _, c := range cases {
		tested = slices.Concat(tested, c.problems, c.warnings)
	}
	declared := 0
	for _, name := range expect.Must(filepath.Glob("*.go")) {
		for node := range ast.Preorder(expect.Must(parser.ParseFile(token.NewFileSet(), name, nil, 0))) {
			spec, ok := node.(*ast.ValueSpec)
			if !ok || len(spec.Values) != 1 {
				continue
			}
			if kind, ok := spec.Type.(*ast.Ident); !ok || kind.Name != "Code" {
				continue
			}
			declared++
			code := Code(expect.Must(strconv.Unquote(spec.Values[0].(*ast.BasicLit).Value)))
			if !slices.Contains(tested, code) || string(code) != spec.Names[0].Name {
				t.Errorf("%s has no case, or is not the value of %s", code, spec.Names[0].Name)
			}
		}
	}
	slices.Sort(tested)
	expect.Equal(t, "the codes that were found in the source", declared, len(slices.Compact(tested)))
}

func TestDoctorJudgesEveryInstanceOfEachPart(t *testing.T) {
	parts := func(change func(*small), want ...string) {
		t.Helper()
		m, r := judged(change)
		m.report = r
		wantLines(t, checkParts, m.Facts, want...)
	}
	parts(func(m *small) { m.Agents, m.Proxies, m.Subscribers = nil, nil, nil }, "warn.*ambientctl install")
	parts(func(m *small) { m.Proxies, m.Subscribers = nil, nil }, "FAULT a has an agent and no proxy", "ambientd's agent")
	parts(func(m *small) { m.Proxies, m.Subscribers, m.agent.Istio = nil, nil, true }, "Istio's agent")
	parts(func(m *small) {
		crashing := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}
		newer := live.Instance{Part: live.Proxy, Node: "a", Name: "newer", Pod: &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{State: crashing}}}}}
		m.Proxies, m.Subscribers = []live.Answer[dump.Local]{{Instance: newer}, *m.proxy}, nil
	}, "FAULT the proxy on a is not ready: CrashLoopBackOff.*logs newer", "ambientd's agent", "ambientd's proxy")
	wantLines(t, checkCertificates, Facts{doctorFacts: doctorFacts{RootLost: true}}, "FAULT control's root is lost", "no CA")
}
