package cniinstall

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	awsVPC = `{"cniVersion":"0.4.0","name":"aws-cni","disableCheck":true,"plugins":[
  {"name":"aws-cni","type":"aws-cni","vethPrefix":"eni","mtu":"9001"},
  {"type":"portmap","capabilities":{"portMappings":true},"snat":true}]}`
	ciliumChained = `{"type":"cilium-cni","chaining-mode":"aws-cni","enable-debug":false}`
	netd          = `{"name":"gke-pod-network","cniVersion":"0.3.1","plugins":[
  {"type":"ptp","mtu":1460,"ipam":{"type":"host-local","ranges":[[{"subnet":"10.4.0.0/24"}]]}},
  {"type":"portmap","capabilities":{"portMappings":true}},
  {"type":"cilium-cni","enable-route-mtu":true}]}`

	thickChain = "00-multus.conf multus-cni-network@0.3.1: multus-shim"
)

// thickMultus is the file of a Multus daemon, which reads its delegate anew at every ADD.
func thickMultus(delegate string) string {
	return fmt.Sprintf(`{"capabilities":{"portMappings":true},"cniVersion":"0.3.1","logLevel":"verbose","name":"multus-cni-network",`+
		`"clusterNetwork":"/host/etc/cni/net.d/%s","type":"multus-shim"}`+"\n", delegate)
}

// thinMultus is the file of a Multus without a daemon, which holds its delegate's text.
func thinMultus(delegate string) string {
	return `{"cniVersion":"0.3.1","name":"multus-cni-network","type":"multus",` +
		`"kubeconfig":"/etc/cni/net.d/multus.d/multus.kubeconfig","delegates":[` + delegate + "]}\n"
}

// firstFile returns the name of the file that Multus or Cilium would build on.
func (m *machine) firstFile(ownPrefix string) string {
	entries, err := os.ReadDir(m.config.ConfDir)
	expect.NoError(m.t, err)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ownPrefix) {
			return entry.Name()
		}
	}
	return ""
}

// wantMultusToCall fails unless the runtime calls Multus, and Multus a file that ends in our entry.
func (m *machine) wantMultusToCall(delegate string) {
	m.t.Helper()
	m.wantChain(thickChain)
	expect.Equal(m.t, "Multus's file", m.files()["00-multus.conf"], thickMultus(delegate))
	list, err := loadLikeARuntime(m.path(delegate))
	expect.NoError(m.t, err)
	expect.Equal(m.t, "the delegate's last plugin", list.Plugins[len(list.Plugins)-1].Network.Type, "ambient-cni")
}

// wantCopyOfMultus fails unless the runtime calls Multus and then us, and Multus's own file and choice are as they would be alone.
func (m *machine) wantCopyOfMultus(delegate string) {
	m.t.Helper()
	m.wantChain(besideThickMultus + " multus-cni-network@0.3.1: multus-shim ambient-cni")
	expect.Equal(m.t, "Multus's file", m.files()["00-multus.conf"], thickMultus(delegate))
	expect.Equal(m.t, "what Multus would choose", m.firstFile("00-multus"), delegate)
	expect.Equal(m.t, "the copy names the delegate", strings.Contains(m.files()[besideThickMultus], "/"+delegate), true)
}

func TestThickMultusThatAdoptedTheCopyIsLedToTheOriginal(t *testing.T) {
	for owned, want := range map[string]func(*machine, string){
		DefaultOwnedName: (*machine).wantCopyOfMultus, "02-mesh.conflist": (*machine).wantMultusToCall,
	} {
		m := newMachine(t, Config{OwnedName: owned}, files{"10-calico.conflist": calico})
		in := m.install()
		m.write("00-multus.conf", thickMultus(m.firstFile("00-multus")))
		in.pass()
		expect.NoError(t, in.Ready())
		want(m, "10-calico.conflist")

		expect.NoError(t, in.Uninstall())
		m.wantFiles(files{"00-multus.conf": thickMultus("10-calico.conflist"), "10-calico.conflist": calico})
	}
}

func TestUninstallLeadsThickMultusAwayFromTheCopy(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-calico.conflist": calico})
	m.install()
	m.write("00-multus.conf", thickMultus(DefaultOwnedName))
	expect.NoError(t, m.installer().Uninstall())
	m.wantFiles(files{"00-multus.conf": thickMultus("10-calico.conflist"), "10-calico.conflist": calico})
}

// The first release turned Multus's file into a list, and deleted the copy that it named.
func TestThickMultusThatNamesADeletedCopyIsMended(t *testing.T) {
	broken := files{
		"00-multus.conflist": `{"cniVersion":"0.3.1","name":"multus-cni-network","plugins":[` + thickMultus(DefaultOwnedName) +
			`,{"installer":{"replaces":"00-multus.conf"},"type":"ambient-cni"}]}`,
		"10-calico.conflist": calico,
	}
	m := newMachine(t, Config{}, broken)
	expect.NoError(t, m.install().Ready())
	m.wantCopyOfMultus("10-calico.conflist")

	m = newMachine(t, Config{}, broken)
	expect.NoError(t, m.installer().Uninstall())
	m.wantFiles(files{"00-multus.conf": thickMultus("10-calico.conflist"), "10-calico.conflist": calico})
}

// The daemon deletes its file when it stops, and picks its delegate again when it starts.
func TestTheCopyFollowsThickMultusAndOutlastsRewritesAtBoot(t *testing.T) {
	m := newMachine(t, Config{}, files{"00-multus.conf": thickMultus("10-calico.conflist"), "10-calico.conflist": calico})
	m.addBinary("multus-shim")
	in := m.install()
	m.wantCopyOfMultus("10-calico.conflist")

	expect.NoError(t, os.Remove(m.path("00-multus.conf")))
	in.pass()
	m.wantChain(besideThickMultus + " k8s-pod-network@0.3.1: calico portmap ambient-cni")
	m.write("00-multus.conf", thickMultus(m.firstFile("00-multus")))
	in.pass()
	m.wantCopyOfMultus("10-calico.conflist")

	// No agent runs yet.
	m.write("10-calico.conflist", calico)
	m.write("00-multus.conf", thickMultus(m.firstFile("00-multus")))
	m.wantCopyOfMultus("10-calico.conflist")
}

func TestThickMultusComesAndGoesAsItWouldAlone(t *testing.T) {
	m := newMachine(t, Config{Mode: Chained}, files{"00-multus.conf": thickMultus("10-calico.conflist"), "10-calico.conflist": calico})
	m.addBinary("multus-shim")
	in := m.install()
	m.wantMultusToCall("10-calico.conflist")

	expect.NoError(t, os.Remove(m.path("00-multus.conf")))
	in.pass()
	m.wantChain(chainedCalico)
	m.write("00-multus.conf", thickMultus(m.firstFile("00-multus")))
	m.wantMultusToCall("10-calico.conflist")

	expect.NoError(t, os.Remove(m.path("10-calico.conflist")))
	in.pass()
	expect.Error(t, in.Ready(), "waiting for 10-calico.conflist")
	m.wantFiles(files{"00-multus.conf": thickMultus("10-calico.conflist")})
}

func TestAFileThatMultusNamesIsNeverRenamed(t *testing.T) {
	initial := files{"00-multus.conf": thickMultus("10-flannel.conf"), "10-flannel.conf": flannel}
	m := newMachine(t, Config{}, initial)
	expect.NoError(t, m.install().Ready())
	m.wantCopyOfMultus("10-flannel.conf")

	m = newMachine(t, Config{Mode: Chained}, initial)
	expect.NoError(t, m.install().Ready())
	m.wantChain("00-multus.conflist multus-cni-network@0.3.1: multus-shim ambient-cni")
	expect.Equal(t, "the delegate", m.files()["10-flannel.conf"], flannel)

	m = newMachine(t, Config{ConfName: "10-flannel.conf"}, initial)
	expect.Error(t, m.install().Ready(), "00-multus.conf names it")
	m.wantFiles(initial)

	m = newMachine(t, Config{Mode: Chained}, files{"10-flannel.conf": flannel})
	m.install()
	m.write("00-multus.conf", thickMultus(m.firstFile("00-multus")))
	expect.NoError(t, m.installer().Uninstall())
	list, err := loadLikeARuntime(m.path("10-flannel.conflist"))
	expect.NoError(t, err)
	expect.Equal(t, "the delegate's plugins", len(list.Plugins), 1)
}

func TestBinaryStaysWhileThinMultusEmbedsTheEntry(t *testing.T) {
	for _, keep := range []string{"", "false"} {
		config, err := ConfigFromEnv(func(name string) string { return map[string]string{"CNI_KEEP_BINARY": keep}[name] })
		expect.NoError(t, err)
		m := newMachine(t, config, files{"10-calico.conflist": calico})
		in := m.install()
		embedding := thinMultus(m.files()[m.firstFile("00-multus")])
		m.write("00-multus.conf", embedding)
		in.pass()
		m.wantCalls(calicoInThin)

		expect.NoError(t, in.Uninstall())
		m.wantFiles(files{"00-multus.conf": embedding, "10-calico.conflist": calico})
		modeOf(t, m.binary())
	}
}

// startCilium writes the file of a Cilium that chains itself to the AWS VPC CNI.
func (m *machine) startCilium() {
	source := m.files()[m.firstFile("05-cilium")]
	if !strings.Contains(source, "cilium-cni") {
		source = appended(source, ciliumChained)
	}
	m.write("05-cilium.conflist", source)
}

func TestChainedCiliumGoesOnFollowingTheRealPrimary(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-aws.conflist": awsVPC})
	in := m.install()
	m.startCilium()
	in.pass()

	changed := strings.Replace(awsVPC, "9001", "1500", 1)
	m.write("10-aws.conflist", changed)
	m.startCilium()
	in.pass()
	m.wantChain("05-cilium.conflist aws-cni@0.4.0: aws-cni portmap cilium-cni ambient-cni")
	expect.NoError(t, in.Uninstall())
	m.wantFiles(files{"05-cilium.conflist": appended(changed, ciliumChained), "10-aws.conflist": changed})
}

// An exclusive Cilium renames the other files, and goes on building its own from them.
func TestCiliumsBackupsKeepNothingOfOurs(t *testing.T) {
	for _, mode := range []Mode{Owned, Chained} {
		for _, running := range []bool{true, false} {
			m := newMachine(t, Config{Mode: mode}, files{"10-aws.conflist": awsVPC})
			in := m.install()
			for name := range m.files() {
				expect.NoError(t, os.Rename(m.path(name), m.path(name+".cilium_bak")))
			}
			m.startCilium()
			if running {
				in.pass()
				expect.Equal(t, "what Cilium builds on", m.firstFile("05-cilium"), "10-aws.conflist.cilium_bak")
			}
			expect.NoError(t, in.Uninstall())
			m.wantFiles(files{"05-cilium.conflist": appended(awsVPC, ciliumChained), "10-aws.conflist.cilium_bak": awsVPC})
		}
	}
}

// GKE's netd deletes its file while the node's network is down.
func TestCopyGoesAndReturnsWithItsOriginal(t *testing.T) {
	const chain = "00-ambientd.conflist gke-pod-network@0.3.1: ptp portmap cilium-cni ambient-cni"
	for _, confName := range []string{"", "10-gke-ptp.conflist"} {
		synctest.Test(t, func(t *testing.T) {
			m := newMachine(t, Config{ConfName: confName}, nil)
			in := m.installer()
			passAfter := func(d time.Duration) {
				in.pass()
				time.Sleep(d)
				in.pass()
			}
			for range 2 * conflictAfter {
				m.write("10-gke-ptp.conflist", netd)
				in.pass()
				expect.NoError(t, in.Ready())
				m.wantChain(chain)

				expect.NoError(t, os.Remove(m.path("10-gke-ptp.conflist")))
				passAfter(time.Second)
				m.wantChain(chain)
				passAfter(5 * time.Second)
				m.wantFiles(files{})
				expect.Error(t, in.Ready(), "waiting for the primary CNI")
			}
		})
	}
}

func TestCopyThatAnEarlierAgentOrphanedGoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, Config{}, files{"10-gke-ptp.conflist": netd})
		m.install()
		expect.NoError(t, os.Remove(m.path("10-gke-ptp.conflist")))
		in := m.install()
		time.Sleep(time.Minute)
		in.pass()
		m.wantFiles(files{})
	})
}

func (m *machine) addBinary(name string) {
	expect.NoError(m.t, os.MkdirAll(m.config.BinDir, 0o755))
	expect.NoError(m.t, os.WriteFile(filepath.Join(m.config.BinDir, name), nil, 0o755))
}

func TestABinaryThatMultusLeftLongAgoDoesNotTurnOwnedModeOff(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-calico.conflist": calico})
	m.addBinary("multus")
	m.install()
	m.wantChain(chainedCalico)

	expect.NoError(t, os.Chtimes(filepath.Join(m.config.BinDir, "multus"), longAgo, longAgo))
	m.install()
	m.wantChain(chainedCalico)
	m.write("10-calico.conflist", calico)
	m.install()
	expect.Equal(t, "the runtime's file", m.firstFile("none"), DefaultOwnedName)
}

func TestCopyStaysWhereTheRuntimeWouldTurnToANetworkWithoutOurEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(t, Config{ConfName: "10-calico.conflist"}, files{"10-calico.conflist": calico, "87-podman.conflist": podman})
		in := m.install()
		expect.NoError(t, os.Remove(m.path("10-calico.conflist")))
		in.pass()
		time.Sleep(2 * orphanGrace)
		in.pass()
		expect.Equal(t, "the runtime's file", m.firstFile("none"), DefaultOwnedName)
		expect.Error(t, in.Ready(), "waiting for 10-calico.conflist")
	})
}

func TestUninstallFailsIfItLeavesAnOldPluginThatAFileNames(t *testing.T) {
	m := newMachine(t, Config{}, files{"00-multus.conf": thinMultus(appended(calico, `{"type":"ambient-cni"}`)), "10-calico.conflist": calico})
	m.addBinary("ambient-cni")
	expect.NoError(t, os.Remove(m.config.BinarySource))
	expect.Error(t, m.installer().Uninstall(), "00-multus.conf still names the plugin")
}
