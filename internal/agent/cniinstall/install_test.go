package cniinstall

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	ownedCalico   = "00-ambientd.conflist k8s-pod-network@0.3.1: calico portmap ambient-cni"
	chainedCalico = "10-calico.conflist k8s-pod-network@0.3.1: calico portmap ambient-cni"
)

func TestInstallThenUninstallRestoresEveryByte(t *testing.T) {
	calicoOnly := files{"10-calico.conflist": calico}
	for name, c := range map[string]struct {
		config  Config
		initial files
		chain   string
		unready string
	}{
		"owned":   {Config{}, files{"10-calico.conflist": calico, "87-podman.conflist": podman, "calico-kubeconfig": "x"}, ownedCalico, ""},
		"chained": {Config{Mode: Chained}, files{"10-calico.conflist": calico, "87-podman.conflist": podman}, chainedCalico, ""},
		"chained, CRLF": {
			Config{Mode: Chained}, files{"10-calico.conflist": strings.ReplaceAll(calico, "\n", "\r\n")}, chainedCalico, "",
		},
		"owned, single plugin": {Config{}, files{"10-flannel.conf": flannel}, "00-ambientd.conflist cbr0@0.4.0: flannel ambient-cni", ""},
		"chained, single plugin": {
			Config{Mode: Chained}, files{"10-flannel.json": flannel}, "10-flannel.conflist cbr0@0.4.0: flannel ambient-cni", "",
		},
		"named by its other extension": {Config{Mode: Chained, ConfName: "10-calico.conf"}, calicoOnly, chainedCalico, ""},
		"named, behind Multus": {
			Config{ConfName: "10-calico.conflist"}, files{"00-multus.conf": multus, "10-calico.conflist": calico},
			"00-multus.conf multus-cni-network@0.3.1: multus", "",
		},
		"named, but not the runtime's choice": {
			Config{ConfName: "87-podman.conflist"}, files{"10-flannel.conf": flannel, "87-podman.conflist": podman},
			"10-flannel.conf cbr0@0.4.0: flannel", "the runtime uses 10-flannel.conf",
		},
		"Multus without a delegate is not copied": {
			Config{}, files{"00-multus.conf": multus + "\n"}, "00-multus.conflist multus-cni-network@0.3.1: multus ambient-cni", "",
		},
		"primary sorts before the owned name": {
			Config{}, files{"00-a.conflist": podman}, "00-a.conflist podman@1.0.0: bridge ambient-cni", "",
		},
		"owned name of the user's": {
			Config{OwnedName: "02-mesh.conflist"}, calicoOnly, "02-mesh.conflist k8s-pod-network@0.3.1: calico portmap ambient-cni", "",
		},
		"long-broken files come first": {Config{}, files{"01-empty.conf": "", "02-cut.conflist": calico[:90], "10-calico.conflist": calico}, ownedCalico, ""},
		"sidecars' entry is kept": {
			Config{Mode: Chained}, files{"87-podman.conflist": appended(podman, istioSidecar)},
			"87-podman.conflist podman@1.0.0: bridge istio-cni ambient-cni", "",
		},
		"ambient istio-cni is left out of the copy": {Config{}, files{"10-calico.conflist": appended(calico, istioAmbient)}, ownedCalico, ""},
		"istio-cni's copy is not the primary": {
			Config{}, files{istioOwnedName: appended(podman, istioAmbient), "10-calico.conflist": calico}, ownedCalico, "",
		},
		"ambient istio-cni is kept on request": {
			Config{IstioEntry: IstioKeep}, files{"87-podman.conflist": appended(podman, istioAmbient)},
			"00-ambientd.conflist podman@1.0.0: bridge istio-cni ambient-cni", "",
		},
		"sidecars' entry is dropped on request": {
			Config{IstioEntry: IstioRemove}, files{"10-calico.conflist": appended(calico, istioSidecar)}, ownedCalico, "",
		},
		"standalone": {Config{Mode: Standalone}, files{}, "YYY-ambient-cni.conf ambient-cni@0.3.1: ambient-cni", ""},
		"standalone list": {
			Config{Mode: Standalone, ConfName: "mesh.conflist", NetworkConfig: `{"name":"mesh","cniVersion":"1.0.0"}`}, files{},
			"mesh.conflist mesh@1.0.0: ambient-cni", "",
		},
		"no primary yet":     {Config{}, files{}, "", "waiting for the primary CNI"},
		"named file missing": {Config{ConfName: "20-other.conf"}, files{"10-flannel.conf": flannel}, "10-flannel.conf cbr0@0.4.0: flannel", "waiting for 20-other.conf"},
		"only a broken file": {Config{}, files{"10-calico.conflist": "{\n\"name\": \"a\",\n}"}, "", "cannot use 10-calico.conflist: line 3"},
		"byte-order mark":    {Config{}, files{"10-calico.conflist": byteOrderMark + calico}, "", "byte-order mark"},
		"bad network name":   {Config{}, files{"87-podman.conflist": strings.Replace(podman, "podman", "a b", 1)}, "87-podman.conflist a b@1.0.0: bridge", "network name"},
		"list named .conf":   {Config{}, files{"10-calico.conf": calico}, "", "must end in .conflist"},
		"owned name is the primary's": {
			Config{OwnedName: "87-podman.conflist"}, files{"87-podman.conflist": podman}, "87-podman.conflist podman@1.0.0: bridge", "refusing to overwrite",
		},
		"standalone name is the primary's": {
			Config{Mode: Standalone, ConfName: "10-flannel.conf"}, files{"10-flannel.conf": flannel}, "10-flannel.conf cbr0@0.4.0: flannel", "refusing to overwrite",
		},
		"list's name is taken": {
			Config{Mode: Chained}, files{"10-a.conf": flannel, "10-a.conflist": podman}, "10-a.conf cbr0@0.4.0: flannel", "10-a.conflist exists",
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, c.config, c.initial)
			if err := m.install().Ready(); c.unready == "" {
				expect.NoError(t, err)
			} else {
				expect.Error(t, err, c.unready)
			}
			m.wantChain(c.chain)

			// Restarting, even in another process, changes nothing.
			installed := m.files()
			m.install().pass()
			m.wantFiles(installed)

			// Nor does the uninstall need the install's settings.
			m.config = Config{BinDir: m.config.BinDir, ConfDir: m.config.ConfDir, RemoveBinary: true}
			expect.NoError(t, m.installer().Uninstall())
			m.wantFiles(c.initial)
			if left, _ := os.ReadDir(m.config.BinDir); len(left) != 0 {
				t.Errorf("left behind: %v", left)
			}
		})
	}
}

func TestOtherPeoplesTextSurvivesTheInstall(t *testing.T) {
	end := strings.LastIndex(calico, "\n  ]")
	for _, mode := range []Mode{Owned, Chained} {
		m := newMachine(t, Config{Mode: mode}, files{"10-calico.conflist": calico})
		target := m.install().installed.target
		got := m.files()[target]
		if !strings.HasPrefix(got, calico[:end]) || !strings.HasSuffix(got, calico[end:]) {
			t.Errorf("%v mode wrote:\n%s", mode, got)
		}
	}
}

func TestChainedInstallReplacesAmbientIstioInOneWrite(t *testing.T) {
	m := newMachine(t, Config{Mode: Chained}, files{
		istioOwnedName:       appended(calico, istioAmbient),
		"10-calico.conflist": appended(calico, istioAmbient),
	})
	expect.NoError(t, m.install().Ready())
	m.wantChain(chainedCalico)
}

func TestSidecarsEntryAddedToTheOwnedFileLastsAsLongAsIstio(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-calico.conflist": calico})
	in := m.install()
	istio := filepath.Join(m.config.BinDir, istioPlugin)
	expect.NoError(t, os.WriteFile(istio, nil, 0o755))
	m.write(DefaultOwnedName, appended(m.files()[DefaultOwnedName], istioSidecar))
	m.write("10-calico.conflist", podman)
	in.pass()
	m.wantChain("00-ambientd.conflist podman@1.0.0: bridge istio-cni ambient-cni")
	expect.NoError(t, os.Remove(istio))
	in.pass()
	m.wantChain("00-ambientd.conflist podman@1.0.0: bridge ambient-cni")
}

func TestSidecarsEntryOutlivesTheOwnedFile(t *testing.T) {
	m := newMachine(t, Config{Mode: Chained}, files{"87-podman.conflist": podman})
	m.install()
	m.config.Mode = Owned
	in := m.install()
	expect.NoError(t, os.WriteFile(filepath.Join(m.config.BinDir, istioPlugin), nil, 0o755))
	m.write(DefaultOwnedName, appended(m.files()[DefaultOwnedName], istioSidecar))
	expect.NoError(t, in.Uninstall())
	m.wantFiles(files{"87-podman.conflist": appended(podman, istioSidecar)})
}

func TestReformattedFileIsLeftAlone(t *testing.T) {
	m := newMachine(t, Config{Mode: Chained}, files{"87-podman.conflist": podman})
	in := m.install()
	var decoded map[string]any
	expect.NoError(t, json.Unmarshal([]byte(appended(m.files()["87-podman.conflist"], istioSidecar)), &decoded))
	text, err := json.MarshalIndent(decoded, "", "\t")
	expect.NoError(t, err)
	m.write("87-podman.conflist", string(text))
	in.pass()
	m.wantFiles(files{"87-podman.conflist": string(text)})
}

func TestChangingTheModeLeavesNoStaleCopy(t *testing.T) {
	m := newMachine(t, Config{OwnedName: "02-mesh.conflist"}, files{"10-calico.conflist": calico})
	m.install()
	m.config.Mode = Chained
	m.install()
	m.wantChain(chainedCalico)
	m.config.Mode, m.config.OwnedName = Owned, ""
	in := m.install()
	m.wantChain(ownedCalico)
	expect.NoError(t, in.Uninstall())
	m.wantFiles(files{"10-calico.conflist": calico})
}

func TestHalfWrittenPrimaryKeepsTheLastGoodCopy(t *testing.T) {
	m := newMachine(t, Config{}, files{"10-calico.conflist": calico, "87-podman.conflist": podman})
	m.install()
	m.write("10-calico.conflist", calico[:100])
	expect.NoError(t, os.Chtimes(m.path("10-calico.conflist"), longAgo, longAgo))
	expect.Error(t, m.install().Ready(), "cannot use 10-calico.conflist")
	m.wantChain(ownedCalico)
}

func TestUninstallDeletesOnlyWhatWasCreated(t *testing.T) {
	m := newMachine(t, Config{}, files{"87-podman.conflist": podman})
	m.install()
	m.write("20-users-copy.conflist", m.files()[DefaultOwnedName])
	expect.NoError(t, m.installer().Uninstall())
	m.wantFiles(files{"20-users-copy.conflist": podman, "87-podman.conflist": podman})
	modeOf(t, m.binary())
}

func TestBinaryStaysWhileAnEntryMayRemain(t *testing.T) {
	m := newMachine(t, Config{Mode: Chained, RemoveBinary: true}, files{"87-podman.conflist": podman})
	in := m.install()
	m.write("87-podman.conflist", m.files()["87-podman.conflist"]+"x")
	expect.Error(t, in.Uninstall(), "87-podman.conflist")
	modeOf(t, m.binary())
}

func TestNoEntryIsWrittenWithoutTheBinary(t *testing.T) {
	initial := files{"10-calico.conflist": calico}
	m := newMachine(t, Config{}, maps.Clone(initial))
	expect.NoError(t, os.Remove(m.config.BinarySource))
	expect.Error(t, m.install().Ready(), "binary")
	m.wantFiles(initial)
}

func TestModesAndLinksAreKept(t *testing.T) {
	m := newMachine(t, Config{}, files{"real": calico})
	expect.NoError(t, os.Chmod(m.path("real"), 0o664))
	expect.NoError(t, os.Symlink("real", m.path("10-calico.conflist")))
	expect.NoError(t, syscall.Mkfifo(m.path("01-pipe.conf"), 0o600))
	expect.NoError(t, os.Chtimes(m.path("01-pipe.conf"), longAgo, longAgo))
	m.install()
	if modeOf(t, m.path(DefaultOwnedName)) != 0o600 || modeOf(t, m.binary()) != 0o755 {
		t.Error("a new file has the wrong mode")
	}
	m.config.GroupRead = true
	if m.install(); modeOf(t, m.path(DefaultOwnedName)) != 0o640 {
		t.Error("the group cannot read the owned file")
	}
	m.config.Mode = Chained
	m.install()
	m.wantChain(chainedCalico)
	if modeOf(t, m.path("real")) != 0o664 || modeOf(t, m.path("10-calico.conflist")).Type() != os.ModeSymlink {
		t.Error("the primary's link or mode was lost")
	}
}

func TestNetworkConfigIsLaidOverTheEntry(t *testing.T) {
	e, err := newEntry(
		cniserver.PluginConfig{AgentSocket: "/run/a.sock", ExcludeNamespaces: []string{"mesh"}},
		byteOrderMark+`{"type":"istio-cni","name":"n","cniVersion":"0.3.1","agent_timeout":"5s","exclude_namespaces":["db","mesh"],"x":1.50}`)
	expect.NoError(t, err)
	want := `{"agent_socket":"/run/a.sock","agent_timeout":"5s","exclude_namespaces":["db","mesh"],"type":"ambient-cni","x":1.50}`
	if got := string(e.inChain(origin{}).text); got != want {
		t.Errorf("got %s", got)
	}
	if keys := e.unreadKeys(); len(keys) != 1 || keys[0] != "x" {
		t.Errorf("the unread keys are %v", keys)
	}
}

func TestSettingsFromTheEnvironment(t *testing.T) {
	load := func(env map[string]string) (Config, error) {
		c, err := ConfigFromEnv(func(name string) string { return env[name] })
		if err == nil {
			_, err = New(c)
		}
		return c, err
	}
	for want, env := range map[Mode]map[string]string{
		Owned:      {"CHAINED_CNI_PLUGIN": " True\n"},
		Chained:    {"ISTIO_OWNED_CNI_CONFIG": "false"},
		Standalone: {"CHAINED_CNI_PLUGIN": "0", "ISTIO_OWNED_CNI_CONFIG": "true"},
	} {
		if c, err := load(env); err != nil || c.Mode != want {
			t.Errorf("%v gives %v, %v", env, c.Mode, err)
		}
	}
	for _, bad := range [][3]string{
		{"CHAINED_CNI_PLUGIN", "yes", "true or false"},
		{"CNI_CONF_NAME", "../10-a.conf", "file name"},
		{"CNI_CONF_NAME", "10-a.yaml", "file name"},
		{"CNI_CONF_NAME", DefaultOwnedName, "owned file"},
		{"ISTIO_OWNED_CNI_CONFIG_FILENAME", "02-a.conf", ".conflist"},
		{"ISTIO_CNI_ENTRY", "maybe", "auto, keep or remove"},
		{"CNI_NETWORK_CONFIG", "{\n\"a\": __LOG_LEVEL__}", "line 2"},
		{"CNI_NETWORK_CONFIG", podman, "not a list"},
		{"CNI_NETWORK_CONFIG", `{"agent_timeout":30}`, "agent_timeout"},
		{"CNI_NETWORK_CONFIG_FILE", filepath.Join(t.TempDir(), "missing"), "no such file"},
	} {
		_, err := load(map[string]string{bad[0]: bad[1]})
		expect.Error(t, err, bad[0])
		expect.Error(t, err, bad[2])
	}
}
