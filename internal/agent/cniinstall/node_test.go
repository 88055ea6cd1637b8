package cniinstall

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/google/go-cmp/cmp"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const (
	calico = `{
  "name": "k8s-pod-network",
  "cniVersion": "0.3.1",
  "x-note": "a <b> & \u00e9, with \"plugins\": [ in it",
  "plugins": [
    {
      "type": "calico",
      "mtu": 0,
      "big": 9007199254740993, "ratio": 1.50,
      "ipam": {"type": "calico-ipam", "plugins": []}
    },
    {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}}
  ],
  "disableCheck": true
}
`
	flannel = `{
  "name": "cbr0",
  "cniVersion": "0.4.0",
  "type": "flannel",
  "delegate": {"isDefaultGateway": true}
}
`
	podman       = `{"name":"podman","cniVersion":"1.0.0","plugins":[{"type":"bridge"}]}`
	multus       = `{"name":"multus-cni-network","cniVersion":"0.3.1","type":"multus"}`
	istioAmbient = `{"type":"istio-cni","ambient_enabled":true}`
	istioSidecar = `{"type":"istio-cni","ambient_enabled":false}`
)

// appended adds an entry to the end of a list, as another installer would.
func appended(list, entry string) string {
	at := strings.LastIndex(list, "]")
	return list[:at] + "," + entry + list[at:]
}

var longAgo = time.Now().Add(-time.Hour)

type files map[string]string

// machine is a node's two CNI directories.
type machine struct {
	t      *testing.T
	config Config
}

func newMachine(t *testing.T, config Config, initial files) *machine {
	root := t.TempDir()
	config.BinarySource = filepath.Join(root, "source")
	config.BinDir, config.ConfDir = filepath.Join(root, "bin"), filepath.Join(root, "net.d")
	expect.NoError(t, os.WriteFile(config.BinarySource, []byte("the plugin"), 0o600))
	expect.NoError(t, os.Mkdir(config.ConfDir, 0o755))
	m := &machine{t, config}
	for name, text := range initial {
		m.write(name, text)
		expect.NoError(t, os.Chtimes(m.path(name), longAgo, longAgo))
	}
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.config.ConfDir, name) }
func (m *machine) binary() string          { return filepath.Join(m.config.BinDir, "ambient-cni") }

func (m *machine) write(name, text string) {
	expect.NoError(m.t, os.WriteFile(m.path(name), []byte(text), 0o644))
}

func (m *machine) files() files {
	entries, err := os.ReadDir(m.config.ConfDir)
	expect.NoError(m.t, err)
	all := files{}
	for _, entry := range entries {
		data, _ := readBounded(m.path(entry.Name()))
		all[entry.Name()] = string(data)
	}
	return all
}

func (m *machine) wantFiles(want files) {
	m.t.Helper()
	if diff := cmp.Diff(want, m.files()); diff != "" {
		m.t.Fatalf("the directory differs (-want +got):\n%s", diff)
	}
}

// chain describes the network that a runtime would load, as libcni reads it.
func (m *machine) chain() string {
	paths, err := libcni.ConfFiles(m.config.ConfDir, []string{".conf", ".conflist", ".json"})
	expect.NoError(m.t, err)
	for _, path := range paths {
		if list, err := loadLikeARuntime(path); err == nil {
			text := fmt.Sprintf("%s %s@%s:", filepath.Base(path), list.Name, list.CNIVersion)
			for _, p := range list.Plugins {
				text += " " + p.Network.Type
			}
			return text
		}
	}
	return ""
}

func loadLikeARuntime(path string) (*libcni.NetworkConfigList, error) {
	data, err := readBounded(path)
	if err != nil {
		return nil, err
	}
	if !isListName(path) {
		single, err := libcni.NetworkPluginConfFromBytes(data)
		if err != nil {
			return nil, err
		}
		return &libcni.NetworkConfigList{Name: single.Network.Name, CNIVersion: single.Network.CNIVersion, Plugins: []*libcni.PluginConfig{single}}, nil
	}
	return libcni.NetworkConfFromBytes(data)
}

func (m *machine) wantChain(want string) {
	m.t.Helper()
	if got := m.chain(); got != want {
		m.t.Fatalf("the runtime loads %q, want %q", got, want)
	}
}

func (m *machine) awaitChain(want string) {
	m.t.Helper()
	expect.Eventually(m.t, "the runtime loads "+want, func() bool { return m.chain() == want })
}

func (m *machine) installer() *Installer {
	m.t.Helper()
	in, err := New(m.config)
	expect.NoError(m.t, err)
	return in
}

// install makes one pass with a new installer.
func (m *machine) install() *Installer {
	in := m.installer()
	in.pass()
	return in
}

func (m *machine) run() (in *Installer, stop func()) {
	in = m.installer()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- in.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		expect.NoError(m.t, <-done)
	})
	m.t.Cleanup(stop)
	return in, stop
}

func modeOf(t *testing.T, path string) os.FileMode {
	t.Helper()
	info, err := os.Lstat(path)
	expect.NoError(t, err)
	return info.Mode()
}
