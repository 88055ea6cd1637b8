package redirect

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

// These have istio-cni's names and effect, and one rule that belongs to the pod itself.
const (
	istioIPTables = `*mangle
:ISTIO_PRERT - [0:0]
:ISTIO_OUTPUT - [0:0]
-A PREROUTING -j ISTIO_PRERT
-A OUTPUT -j ISTIO_OUTPUT
-A ISTIO_PRERT -m mark --mark 0x539/0xfff -j CONNMARK --set-xmark 0x111/0xfff
-A ISTIO_OUTPUT -m connmark --mark 0x111/0xfff -j CONNMARK --restore-mark
COMMIT
*nat
:ISTIO_PRERT - [0:0]
:ISTIO_OUTPUT - [0:0]
-A OUTPUT -p udp -m comment --comment pods-own -j RETURN
-A PREROUTING -j ISTIO_PRERT
-A OUTPUT -j ISTIO_OUTPUT
-A ISTIO_PRERT -p tcp ! --dport 15008 -j REDIRECT --to-ports 15006
-A ISTIO_OUTPUT -p tcp ! -o lo -m mark ! --mark 0x539/0xfff -j REDIRECT --to-ports 15001
COMMIT
`
	istioNFTables = `table inet istio-ambient-nat {
	chain istio-prerouting { tcp dport != 15008 redirect to :15006; }
	chain istio-output { oif != lo meta l4proto tcp meta mark & 0xfff != 0x539 redirect to :15001; }
	chain prerouting { type nat hook prerouting priority -100; jump istio-prerouting; }
	chain output { type nat hook output priority -100; jump istio-output; }
}
table inet istio-ambient-mangle { chain output { type route hook output priority -150; }; }
table ip pods-own { chain c { }; }
`
)

func (l *lab) restore(flavour, rules string) {
	for _, program := range []string{"iptables", "ip6tables"} {
		run(l, l.pod, rules, program+"-"+flavour+"-restore", "--noflush")
	}
}

func TestTakingOverFromIstioLeavesNoGapAndNoRule(t *testing.T) {
	for name, install := range map[string]func(*lab){
		"iptables-nft": func(l *lab) { l.restore("nft", istioIPTables) },
		"nftables":     func(l *lab) { run(l, l.pod, istioNFTables, "nft", "-f", "-") },
	} {
		t.Run(name, func(t *testing.T) {
			eachBackend(t, func(l *lab) {
				l.startProxy()
				install(l)
				if s := l.state(); !s.Istio || s.IstioLegacy || s.Backend != "" {
					l.Errorf("before: %+v", s)
				}
				open := l.reaches(l.outbound(v6.far, 80), "outbound to "+at(v6.far, 80))

				var stop atomic.Bool
				var wg sync.WaitGroup
				defer wg.Wait()
				defer stop.Store(true)
				wg.Go(func() {
					for i := 0; i < 2000 && !stop.Load(); i++ {
						s, err := l.outbound(v4.far, 80).open(patience)
						if err != nil || !strings.HasPrefix(s.greeting, "outbound") {
							l.Errorf("during the change: %+v, %v", s, err)
							return
						}
						_ = s.Close()
					}
				})
				l.apply(fullConfig())
				l.echoes(open, 10)
				if rules := run(l, l.pod, "", "iptables-nft-save") + ruleset(l, l.pod); strings.Contains(strings.ToLower(rules), "istio") || !strings.Contains(rules, "pods-own") {
					l.Errorf("after:\n%s", rules)
				}

				if err := l.r.HandBack(l.pod); err == nil {
					l.Error("HandBack left the pod to nobody")
				}
				install(l)
				if err := l.r.Verify(l.pod, fullConfig()); !errors.Is(err, ErrDrift) {
					l.Errorf("with both sets of rules, Verify = %v", err)
				}
				expect.NoError(l, l.r.HandBack(l.pod))
				l.has("")
				l.echoes(open, 10)
				l.isCaptured(v6)

				stop.Store(true)
				wg.Wait()
				expect.NoError(l, l.r.Remove(l.pod))
				l.isBare(v4)
				expect.Equal(l, earlyDemux, l.earlyDemux(), "1")
			})
		})
	}
}

func TestDropsLeftByACrashOfIstioAreRemoved(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	rules := istioIPTables + "*filter\n"
	for _, chain := range []string{"INPUT", "FORWARD", "OUTPUT"} {
		rules += fmt.Sprintf("-A %[1]s -p tcp --dport 81 -j DROP\n-I %[1]s -p tcp -j DROP\n-I %[1]s -p udp -j DROP\n", chain)
	}
	l.restore("nft", rules+"COMMIT\n")
	l.startProxy()
	l.apply(fullConfig())
	l.isCaptured(v4)
	l.isCaptured(v6)
	if saved := run(t, l.pod, "", "iptables-nft-save"); strings.Count(saved, "-j DROP") != 3 {
		t.Errorf("the pod's own drops must stay:\n%s", saved)
	}
}

func TestSidecarRulesAreLeftAlone(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.restore("nft", "*nat\n:ISTIO_OUTPUT - [0:0]\n:ISTIO_REDIRECT - [0:0]\n-A OUTPUT -j ISTIO_OUTPUT\n-A ISTIO_OUTPUT -j ISTIO_REDIRECT\nCOMMIT\n")
	before := ruleset(t, l.pod)
	expect.NoError(t, l.r.Remove(l.pod))
	if after := ruleset(t, l.pod); after != before || l.state().Istio {
		t.Errorf("%+v:\n%s", l.state(), after)
	}
}

func TestLegacyRulesAreReportedAndKeepWorking(t *testing.T) {
	nstest.NeedRealRoot(t)
	eachBackend(t, func(l *lab) {
		l.startProxy()
		if s := l.state(); s.IstioLegacy {
			l.Errorf("in a bare pod: %+v", s)
		}
		l.restore("legacy", istioIPTables)
		l.apply(fullConfig())
		if s := l.state(); !s.IstioLegacy || s.Istio || s.Backend != NFTables {
			l.Errorf("with legacy rules: %+v", s)
		}
		l.isCaptured(v4)
		expect.NoError(l, l.r.Remove(l.pod))
		l.isCaptured(v6)
		l.reaches(call{l.pod, at(v4.node, 20001), at(v4.pod, 80), asProxy}, "app from "+v4.node)
	})
}
