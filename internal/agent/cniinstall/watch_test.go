package cniinstall

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestInstallReturnsAfterDamage(t *testing.T) {
	for mode, chain := range map[Mode]string{Owned: ownedCalico, Chained: chainedCalico} {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			m := newMachine(t, Config{Mode: mode}, nil)
			in, stop := m.run()
			expect.Eventually(t, "it waits for the primary", func() bool { return strings.Contains(in.Ready().Error(), "waiting") })
			m.write("10-calico.conflist", calico)
			m.awaitChain(chain)

			m.write(strings.Fields(chain)[0], calico)
			m.awaitChain(chain)

			expect.NoError(t, os.WriteFile(m.binary(), []byte("the plugin of an older release"), 0o755))
			expect.Eventually(t, "the binary is back", func() bool {
				data, _ := os.ReadFile(m.binary())
				return string(data) == "the plugin"
			})

			expect.NoError(t, os.Rename(m.config.ConfDir, m.config.ConfDir+".old"))
			expect.NoError(t, os.MkdirAll(m.config.ConfDir, 0o755))
			m.write("10-calico.conflist", calico)
			m.awaitChain(chain)
			expect.Eventually(t, "it is ready", func() bool { return in.Ready() == nil })

			stop()
			m.wantChain(chain)
			expect.NoError(t, in.Healthy())
		})
	}
}

func TestInstallFollowsTheRuntimesChoice(t *testing.T) {
	for mode, file := range map[Mode]string{Owned: DefaultOwnedName, Chained: "05-new.conflist"} {
		m := newMachine(t, Config{Mode: mode}, files{"10-calico.conflist": calico})
		in, _ := m.run()
		expect.Eventually(t, "it is ready", func() bool { return in.Ready() == nil })
		m.write("05-new.conflist", podman)
		m.awaitChain(file + " podman@1.0.0: bridge ambient-cni")

		expect.NoError(t, in.Uninstall())
		in.pass()
		m.wantFiles(files{"05-new.conflist": podman, "10-calico.conflist": calico})
	}
}

// The primary CNI rewrites its file at every boot, and the runtime may read the
// directory at any moment of that.
func TestOwnedCopyOpensNoGapWhileThePrimaryRewrites(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-calico.conflist": calico})
	in, _ := m.run()
	m.awaitChain(ownedCalico)
	for mtu := range 3 * conflictAfter {
		setting := fmt.Sprintf(`"mtu": %d,`, 1400+mtu)
		expect.NoError(t, os.Remove(m.path("10-calico.conflist")))
		m.write("10-calico.conflist", strings.Replace(calico, `"mtu": 0,`, setting, 1))
		expect.Eventually(t, "the copy has the new setting", func() bool {
			m.wantChain(ownedCalico)
			return strings.Contains(m.files()[DefaultOwnedName], setting)
		})
	}
	in.pass()
	expect.NoError(t, in.Ready())
}

func TestFightBacksOffAndIsNamed(t *testing.T) {
	for want, c := range map[string]struct {
		mode    Mode
		primary string
		undo    func(*machine)
	}{
		`"calico" CNI`: {Chained, calico, func(m *machine) { m.write("10-a.conflist", calico) }},
		"istio-cni seems to be running": {Owned, calico, func(m *machine) {
			m.write(DefaultOwnedName, appended(calico, istioAmbient))
		}},
		"cni.exclusive": {Owned, strings.ReplaceAll(podman, "bridge", "cilium-cni"), func(m *machine) {
			_ = os.Rename(m.path(DefaultOwnedName), m.path(DefaultOwnedName+".cilium_bak"))
		}},
	} {
		synctest.Test(t, func(t *testing.T) {
			registry := prometheus.NewRegistry()
			m := newMachine(t, Config{Mode: c.mode, Metrics: registry}, files{"10-a.conflist": c.primary})
			in := m.install()
			c.undo(m)
			in.pass()
			expect.NoError(t, in.Ready())

			for range 300 {
				c.undo(m)
				in.pass()
				time.Sleep(100 * time.Millisecond)
			}
			expect.Error(t, in.Ready(), "conflict over "+m.config.ConfDir)
			expect.Error(t, in.Ready(), want)
			expect.NoError(t, in.Healthy())
			if got := gather(t, registry); got["istio_cni_install_ready"] != 0 ||
				got["ambientd_cni_reinstalls_total"] > 15 || got["istio_cni_installs_total"] != got["ambientd_cni_reinstalls_total"]+1 {
				t.Errorf("after 300 rewrites the metrics are %v", got)
			}

			for range 2 {
				time.Sleep(conflictQuiet)
				in.pass()
			}
			if got := gather(t, registry); got["istio_cni_install_ready"] != 1 || !strings.HasSuffix(m.chain(), " ambient-cni") {
				t.Errorf("after the fight: %v, and the runtime loads %q", in.Ready(), m.chain())
			}
		})
	}
}

func gather(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	families, err := registry.Gather()
	expect.NoError(t, err)
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.Metric {
			values[family.GetName()] += m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	return values
}

func TestWriteYieldsToAConcurrentChange(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-a.conflist": podman})
	expect.Error(t, writeConfig(m.path("10-a.conflist"), []byte(calico), []byte(flannel), 0o600), errChanged.Error())
	m.wantFiles(files{"10-a.conflist": podman})
}

func TestStuckPassFailsLiveness(t *testing.T) {
	in := newMachine(t, Config{}, nil).installer()
	in.busySince.Store(&longAgo)
	expect.Error(t, in.Healthy(), "waiting for the disk")
}
