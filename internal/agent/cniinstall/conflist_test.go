package cniinstall

import (
	"bytes"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// FuzzConflist holds the editor against libcni: whatever a runtime accepts has
// the same plugins with ours added, and taking ours out restores every byte.
func FuzzConflist(f *testing.F) {
	for _, seed := range []string{
		calico, podman, flannel, calico[:120], appended(podman, istioAmbient),
		`{"name":"a","plugins":[{"type":"x"}],"plugins" : [ {"type":"y"} , {"type":"z"} ] }`,
		`{"name":"a","pl\u0075gins":[{"type":"{,"}` + "\r\n," + `{"type":"x","installer":7,"ambient_enabled":"no"}]}`,
		`{"name":"a","plugins":[null,[],"{"]}`,
		`{"name":"a","plugins":[]}`,
		`null`,
	} {
		f.Add([]byte(seed))
	}
	e, err := newEntry(cniserver.PluginConfig{ExcludeNamespaces: []string{"a"}}, "")
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if single, err := parseConfig("a.conf", data); err == nil {
			if _, err := parseConfig("a.conflist", single.bytes()); err != nil {
				t.Fatalf("%q became an unreadable list: %v", data, err)
			}
		}
		list, err := parseConfig("a.conflist", data)
		if err != nil {
			return
		}
		if !bytes.Equal(list.bytes(), data) {
			t.Fatalf("%q came back as %q", data, list.bytes())
		}
		edited := list.with(e.inChain(origin{})).bytes()
		again, err := parseConfig("a.conflist", edited)
		expect.NoError(t, err)
		if _, had := list.find(plugin.isOurs); !had && !bytes.Equal(again.without(plugin.isOurs).bytes(), data) {
			t.Fatalf("%q was not restored from %q", data, edited)
		}
		before, err := libcni.NetworkConfFromBytes(data)
		if err != nil {
			return
		}
		after, err := libcni.NetworkConfFromBytes(edited)
		expect.NoError(t, err)
		if len(after.Plugins) != len(before.Plugins)+1 || after.Plugins[len(before.Plugins)].Network.Type != cniserver.PluginType {
			t.Fatalf("a runtime does not find the plugin last in %q", edited)
		}
	})
}
