package cniinstall

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// These are the files of Multus 4.3's thin_entrypoint, below CNI 1.0.0 and from it on.
const (
	thinSingleFormat = `{
        "cniVersion": %q,
        "name": "multus-cni-network",
        "type": "multus",
        "capabilities": {"portMappings":true},
        "cniConf": "/host/etc/cni/multus/net.d",
        "kubeconfig": "/etc/cni/net.d/multus.d/multus.kubeconfig",
        "delegates": [
                %s
        ]
}
`
	thinListFormat = `{
    "cniVersion": %q,
    "name": "multus-cni-network",
    "plugins": [ {
        "type": "multus",
        "capabilities": {"portMappings":true},
        "cniConf": "/host/etc/cni/multus/net.d",
        "kubeconfig": "/etc/cni/net.d/multus.d/multus.kubeconfig",
        "delegates": [
            %s
        ]
    }]
}
`
	calicoInThin = "00-ambientd.json multus-cni-network@0.3.1: multus(k8s-pod-network@0.3.1: calico portmap ambient-cni)"
	podmanInThin = "00-multus.conf-ambientd.conflist multus-cni-network@1.0.0: multus(podman@1.0.0: bridge) ambient-cni"
)

// thinCases has a primary CNI for each form that Multus's file takes.
var thinCases = map[string]struct{ name, text, calls string }{
	"list below 1.0.0": {"10-calico.conflist", calico, calicoInThin},
	"list of 1.0.0":    {"87-podman.conflist", podman, podmanInThin},
	"single plugin":    {"10-flannel.conf", flannel, "00-ambientd.json multus-cni-network@0.4.0: multus(cbr0@0.4.0: flannel ambient-cni)"},
}

// startThinMultus does what thin_entrypoint does, and returns the file that it embedded and the one that it wrote.
func (m *machine) startThinMultus() (master, own string) {
	paths, err := libcni.ConfFiles(m.config.ConfDir, []string{".conf", ".conflist"})
	expect.NoError(m.t, err)
	for _, path := range paths {
		if master = filepath.Base(path); !strings.HasPrefix(master, "00-multus.conf") {
			break
		}
	}
	var keys map[string]any
	expect.NoError(m.t, json.Unmarshal([]byte(m.files()[master]), &keys))
	text, err := json.Marshal(keys)
	expect.NoError(m.t, err)
	own, format := "00-multus.conf", thinSingleFormat
	if keys["cniVersion"] == "1.0.0" {
		own, format = "00-multus.conflist", thinListFormat
	}
	m.write(own, fmt.Sprintf(format, keys["cniVersion"], text))
	return master, own
}

// wantCalls is wantChain with the network that thin Multus calls, in brackets.
func (m *machine) wantCalls(want string) {
	m.t.Helper()
	got := m.chain()
	name, _, _ := strings.Cut(got, " ")
	outer, err := loadLikeARuntime(m.path(name))
	expect.NoError(m.t, err)
	var keys struct{ Delegates []json.RawMessage }
	expect.NoError(m.t, json.Unmarshal(outer.Plugins[0].Bytes, &keys))
	for _, delegate := range keys.Delegates[:min(1, len(keys.Delegates))] {
		inner, err := libcni.NetworkConfFromBytes(delegate)
		expect.NoError(m.t, err)
		calls := fmt.Sprintf("%s@%s:", inner.Name, inner.CNIVersion)
		for _, p := range inner.Plugins {
			calls += " " + p.Network.Type
		}
		got = strings.Replace(got, ": multus", ": multus("+calls+")", 1)
	}
	expect.Equal(m.t, "what a new pod goes through", got, want)
}

func TestTheCopyOfThinMultusOutlastsRewritesAtBoot(t *testing.T) {
	for name, c := range thinCases {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, Config{RemoveBinary: true}, files{c.name: c.text})
			m.addBinary("multus")
			m.startThinMultus()
			alone := m.files()
			expect.NoError(t, m.install().Ready())
			m.wantCalls(c.calls)
			installed := m.files()

			// No agent runs yet.
			m.write(c.name, c.text)
			master, _ := m.startThinMultus()
			expect.Equal(t, "what Multus chose", master, c.name)
			m.wantFiles(installed)

			m.install().pass()
			m.wantFiles(installed)
			expect.NoError(t, m.installer().Uninstall())
			m.wantFiles(alone)
		})
	}
}

func TestTheCopyOfThinMultusDiffersOnlyByTheEntry(t *testing.T) {
	const second = `{"cniVersion":"0.3.1","name":"storage","type":"macvlan"}`
	m := newMachine(t, Config{}, files{"00-multus.conf": fmt.Sprintf(thinSingleFormat, "0.3.1", calico+","+second)})
	m.install()
	const ours = `{"installer":{"created":"00-ambientd.json","copy_of":"00-multus.conf"},"type":"ambient-cni"}`
	want := fmt.Sprintf(thinSingleFormat, "0.3.1", appended(calico, ours)+","+second)
	if got := m.files()[besideThinSingle]; !sameJSON([]byte(got), []byte(want)) {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestTheCopyFollowsThinMultus(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-primary.conflist": calico})
	_, own := m.startThinMultus()
	in := m.install()
	for range 2 * conflictAfter {
		for _, next := range [][2]string{{podman, podmanInThin}, {calico, calicoInThin}} {
			expect.NoError(t, os.Remove(m.path(own)))
			m.write("10-primary.conflist", next[0])
			_, own = m.startThinMultus()
			in.pass()
			expect.NoError(t, in.Ready())
			m.wantCalls(next[1])
			expect.Equal(t, "the number of files", len(m.files()), 3)
		}
	}

	m.write(own, m.files()[own][:50])
	expect.NoError(t, os.Chtimes(m.path(own), longAgo, longAgo))
	expect.Error(t, m.install().Ready(), "cannot use 00-multus.conf")
	m.wantCalls(calicoInThin)

	expect.NoError(t, os.Remove(m.path(own)))
	in.pass()
	m.wantChain(ownedCalico)
	expect.Equal(t, "the number of files", len(m.files()), 2)
}

func TestTheCopyOfThinMultusDoesNotOutliveTheNetwork(t *testing.T) {
	for _, c := range thinCases {
		synctest.Test(t, func(t *testing.T) {
			m := newMachine(t, Config{}, files{c.name: c.text})
			_, own := m.startThinMultus()
			m.install()
			expect.NoError(t, os.Remove(m.path(own)))
			expect.NoError(t, os.Remove(m.path(c.name)))
			in := m.install()
			m.wantCalls(c.calls)
			time.Sleep(orphanGrace)
			in.pass()
			m.wantFiles(files{})
		})
	}
}

func TestThinMultusThatArrivesAfterTheMesh(t *testing.T) {
	for _, binaryFirst := range []bool{true, false} {
		m := newMachine(t, Config{}, files{"10-calico.conflist": calico})
		in := m.install()
		if binaryFirst {
			m.addBinary("multus")
			in.pass()
		}
		_, own := m.startThinMultus()
		written := m.files()[own]
		in.pass()
		expect.NoError(t, in.Ready())
		m.wantCalls(calicoInThin)
		m.wantFiles(files{besideThinSingle: m.files()[besideThinSingle], own: written, "10-calico.conflist": calico})

		m.startThinMultus()
		m.wantCalls(calicoInThin)
		expect.Equal(t, "Multus still embeds the entry", strings.Contains(m.files()[own], "ambient-cni"), false)
	}
}

// The first release chained into Multus's file, as chained mode does.
func TestOnePassMovesAChainedEntryOutOfThinMultus(t *testing.T) {
	for name, c := range thinCases {
		for _, rebooted := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", rebooted ", rebooted), func(t *testing.T) {
				m := newMachine(t, Config{Mode: Chained}, files{c.name: c.text})
				m.startThinMultus()
				want := m.files()
				m.install()
				if rebooted {
					m.startThinMultus()
				}
				m.config.Mode = Owned
				in := m.install()
				m.wantCalls(c.calls)
				target := in.installed.target
				want[target] = m.files()[target]
				m.wantFiles(want)

				m.config.Mode = Chained
				m.install()
				expect.Equal(t, "the chain ends in the entry", strings.HasSuffix(m.chain(), ": multus ambient-cni"), true)
				expect.Equal(t, "the copy", m.files()[target], "")
			})
		}
	}
}

// istio-cni renames Multus's file to chain itself, and keeps the version only in the list.
func TestTheCopyOfThinMultusReplacesAmbientIstio(t *testing.T) {
	m := newMachine(t, Config{}, files{
		"00-multus.conflist": `{"cniVersion":"0.3.1","name":"multus-cni-network","plugins":[{"type":"multus","delegates":[` +
			appended(calico, istioAmbient) + `]},` + istioAmbient + `]}`,
	})
	expect.NoError(t, m.install().Ready())
	m.wantCalls(calicoInThin)
}

func TestThinMultusIsChainedWhereNoCopyWouldDo(t *testing.T) {
	const chained = "00-multus.conflist multus-cni-network@0.3.1: multus ambient-cni"
	single := func(text string) files { return files{"00-multus.conf": text} }
	for name, c := range map[string]struct {
		config  Config
		initial files
		chain   string
	}{
		"owned name of the user's": {Config{OwnedName: "00-a.conflist"}, single(thinMultus(calico)), chained},
		"named":                    {Config{ConfName: "00-multus.conf"}, single(thinMultus(calico)), chained},
		"no delegate":              {Config{}, single(thinMultus("")), chained},
		"broken delegate":          {Config{}, single(thinMultus("1")), chained},
		"delegate with no version": {Config{}, single(thinMultus(`{"name":"a","type":"bridge"}`)), chained},
		"delegate with only us":    {Config{}, single(thinMultus(`{"cniVersion":"0.3.1","name":"a","type":"ambient-cni"}`)), chained},
		"delegate that is unused": {
			Config{}, single(strings.Replace(thinMultus(calico), `"type"`, `"clusterNetwork":"calico","type"`, 1)), chained,
		},
		"another plugin follows": {
			Config{},
			files{"00-multus.conflist": appended(fmt.Sprintf(thinListFormat, "0.3.1", calico), istioSidecar)},
			"00-multus.conflist multus-cni-network@0.3.1: multus istio-cni ambient-cni",
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, c.config, maps.Clone(c.initial))
			expect.NoError(t, m.install().Ready())
			m.wantChain(c.chain)
			expect.NoError(t, m.installer().Uninstall())
			m.wantFiles(c.initial)
		})
	}
}

// The first release takes besideThinSingle for Multus's own file, and chains into it.
func TestARollbackGivesTheCopyANameThatItDeletes(t *testing.T) {
	expect.Equal(t, "the list's name", stem(besideThinSingle)+".conflist", DefaultOwnedName)
}
