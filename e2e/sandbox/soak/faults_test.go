package soak

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func (s *soak) faults() map[string]func() {
	nft := nstest.NeedProgram(s.t, "nft")
	restart := func(part sandbox.Part, kill bool) func() {
		return func() {
			options := sandbox.RestartOptions{Kill: kill}
			if part != sandbox.Control {
				options.Node = restartedNodes[s.random.IntN(len(restartedNodes))]
			}
			s.m.Restart(part, options)
		}
	}
	return map[string]func(){
		"churn a pod":     s.churn,
		"flip a label":    s.flip,
		"edit a policy":   s.editPolicy,
		"lose packets":    func() { s.drop(nft, "numgen random mod 100 < 10") },
		"partition":       func() { s.drop(nft, "") },
		"upgrade a proxy": restart(sandbox.Proxy, false),
		"kill a proxy":    restart(sandbox.Proxy, true),
		"restart agent":   restart(sandbox.Agent, false),
		"kill an agent":   restart(sandbox.Agent, true),
		"kill control":    restart(sandbox.Control, true),
	}
}

// churn gives the STRICT namespace a new pod for a moment.
func (s *soak) churn() {
	s.churned++
	name := fmt.Sprint("vault/job-", s.churned)
	s.m.Apply("churn.yaml", harness.Pod(name, fmt.Sprint("node-", 1+s.random.IntN(3))))
	// The subtest's end closes the server, which would keep the pod's namespace alive.
	s.t.Run(name, func(t *testing.T) {
		m := s.m.For(t)
		m.Echo(name, port)
		address := m.Addr(name, port)
		var always atomic.Int64
		always.Store(1)
		s.probe(t.Context(), "outside/legacy", name, address, &always)
		m.Eventually("the new pod to answer", func() error {
			_, err := s.converse(t.Context(), "clients/api", address, 0, 1<<16)
			return err
		})
	})
	s.m.Remove("churn.yaml")
}

// toggle moves an epoch on: before the change that lifts a restriction, and
// after the one that brings it.
func toggle(epoch *atomic.Int64, change func(restricted bool)) {
	if epoch.Load()%2 == 1 {
		epoch.Add(1)
		change(false)
	} else {
		change(true)
		epoch.Add(1)
	}
}

func (s *soak) flip() {
	toggle(&s.flipped, func(enrolled bool) {
		s.m.Write("flip.yaml", harness.Namespace("flip", enrolled))
		s.m.WaitEnrolled("flip/app", enrolled)
	})
}

func (s *soak) editPolicy() {
	toggle(&s.guestDenied, func(denied bool) {
		account := "nobody"
		if denied {
			account = "guest"
		}
		s.m.Write("policy.yaml", deny("edited", account))
		s.m.Eventually("the policy to arrive", func() error {
			if !strings.Contains(s.m.Get("proxy/"+steadyNode, "http://127.0.0.1:15000/config_dump"), `"Exact":"cluster.local/ns/clients/sa/`+account) {
				return fmt.Errorf("the proxy has no policy about %s", account)
			}
			return nil
		})
	})
}

// drop discards the matching packets that reach one node from the others.
func (s *soak) drop(nft, match string) {
	node := fmt.Sprint("node/node-", 1+s.random.IntN(3))
	run := func(command string) {
		if output, err := harness.Output(s.t.Context(), s.m.Sandbox, node, nft, command); err != nil {
			s.t.Fatalf("nft %s: %v: %s", command, err, output)
		}
	}
	run(`add table inet fault; add chain inet fault in { type filter hook prerouting priority -400; }; ` +
		`add rule inet fault in iifname "eth0" meta l4proto tcp ` + match + ` drop`)
	time.Sleep(min(*duration, time.Duration(s.random.IntN(6000))*time.Millisecond) + 500*time.Millisecond)
	run("delete table inet fault")
}
