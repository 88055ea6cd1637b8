package sandbox_test

import (
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/e2e/sandbox/script"
)

var (
	scriptCount = flag.Int("scripts", 320, "how many socket scripts to compare on each backend")
	scriptSeed  = flag.Uint64("script-seed", 1, "the seed of the first socket script; the others count up from it")
)

const (
	// Each script has a port of its own, between the mesh's and the ephemeral ones.
	firstScriptPort, mostScripts = 16000, 16000
	scriptsAtOnce                = 48
	// After so many differences no more scripts are started.
	mostDifferences = 10
)

// scriptPath is the way that a script's connection takes.
type scriptPath struct {
	client, server string
	version        int
	byService      bool
}

// scriptPaths has clients called web, and servers called cache on the same node and db on another.
// Only shop is in the mesh.
func scriptPaths() (paths []scriptPath) {
	for _, pods := range [][2]string{{"shop/web", "shop/cache"}, {"shop/web", "shop/db"}, {"shop/web", "legacy/db"}, {"legacy/web", "shop/db"}} {
		for _, version := range []int{4, 6} {
			paths = append(paths, scriptPath{pods[0], pods[1], version, false}, scriptPath{pods[0], pods[1], version, true})
		}
	}
	return paths
}

// withoutMesh returns the same path between the pods' twins in the namespace plain.
func (p scriptPath) withoutMesh() scriptPath {
	twin := strings.NewReplacer("shop/", "plain/", "legacy/", "plain/")
	p.client, p.server = twin.Replace(p.client), twin.Replace(p.server)
	return p
}

var scriptServers = []string{"shop/cache", "shop/db", "legacy/db", "plain/cache", "plain/db"}

func scriptServiceIP(server string, version int) netip.Addr {
	format := "10.96.0.%d"
	if version == 6 {
		format = "fd00:10:96::%d"
	}
	return netip.MustParseAddr(fmt.Sprintf(format, 1+slices.Index(scriptServers, server)))
}

// scriptManifests gives each server a Service with the ports that are listed for it.
func scriptManifests(ports map[string][]string) string {
	manifests := harness.Namespace("shop", true)
	for _, client := range []string{"shop/web", "legacy/web", "plain/web"} {
		manifests += harness.Pod(client, "node-1")
	}
	for _, server := range scriptServers {
		namespace, name, _ := strings.Cut(server, "/")
		node := "node-2"
		if name == "cache" {
			node = "node-1"
		}
		manifests += harness.Pod(server, node) + fmt.Sprintf(`---
apiVersion: v1
kind: Service
metadata: {namespace: %s, name: %s}
spec:
  clusterIP: "%[3]s"
  clusterIPs: ["%[3]s", "%[4]s"]
  ipFamilies: [IPv4, IPv6]
  ipFamilyPolicy: RequireDualStack
  selector: {app: %[2]s}
  ports: [%[5]s]
`, namespace, name, scriptServiceIP(server, 4), scriptServiceIP(server, 6), strings.Join(ports[server], ", "))
	}
	return manifests
}

// translateServices does kube-proxy's work on the clients' node.
func translateServices(m *harness.Mesh) {
	var rules string
	for _, server := range scriptServers {
		rules += fmt.Sprintf("ip daddr %s dnat ip to %s; ip6 daddr %s dnat ip6 to %s; ",
			scriptServiceIP(server, 4), m.IP(server, 4), scriptServiceIP(server, 6), m.IP(server, 6))
	}
	m.Nft("node/node-1", "table inet services { chain translate { type nat hook prerouting priority dstnat; %s }; }", rules)
}

func (p scriptPath) stage(m *harness.Mesh, port uint16) script.Stage {
	client, server := script.Pod{Name: p.client, IP: m.IP(p.client, p.version)}, script.Pod{Name: p.server, IP: m.IP(p.server, p.version)}
	dialled := server.IP
	if p.byService {
		dialled = scriptServiceIP(p.server, p.version)
	}
	return script.Stage{Sandbox: m.Sandbox, Client: client, Server: server, Dialled: netip.AddrPortFrom(dialled, port)}
}

func TestRandomSocketScriptsEndAsWithoutTheMesh(t *testing.T) {
	harness.Needs(t, "nft")
	if *scriptCount > mostScripts {
		t.Fatalf("there are ports for %d scripts: run the rest with another -script-seed", mostScripts)
	}
	paths := scriptPaths()
	pathOf := func(i int) scriptPath { return paths[(*scriptSeed+uint64(i))%uint64(len(paths))] }
	ports := map[string][]string{}
	for i := range *scriptCount {
		if path := pathOf(i); path.byService {
			ports[path.server] = append(ports[path.server], fmt.Sprintf("{name: p%d, port: %[1]d}", firstScriptPort+i))
		}
	}
	harness.OnEachBackend(t, func(t *testing.T, backend string) {
		m := harness.Up(t, harness.Options{Manifests: scriptManifests(ports), Backend: backend})
		translateServices(m)
		var differences atomic.Int32
		var playing errgroup.Group
		playing.SetLimit(scriptsAtOnce)
		defer playing.Wait() //nolint:errcheck // The scripts report to t.
		for i := 0; i < *scriptCount && differences.Load() < mostDifferences; i++ {
			seed, path, port := *scriptSeed+uint64(i), pathOf(i), uint16(firstScriptPort+i)
			plain, meshed := path.withoutMesh().stage(m, port), path.stage(m, port)
			playing.Go(func() error {
				s := script.Generate(seed)
				if err := compareScript(t, s, plain, meshed); err != nil {
					differences.Add(1)
					t.Errorf("-scripts=1 -script-seed=%d, %+v:\n%s\n%v", seed, path, s, err)
				}
				return nil
			})
		}
	})
}

func compareScript(t *testing.T, s script.Script, plain, meshed script.Stage) error {
	want, err := s.Play(t.Context(), plain)
	if err != nil {
		return fmt.Errorf("without the mesh: %w", err)
	}
	got, err := s.Play(t.Context(), meshed)
	if err != nil {
		return fmt.Errorf("with the mesh: %w", err)
	}
	if !slices.Equal(got, want) {
		return fmt.Errorf("without the mesh:\n\t%s\nwith it:\n\t%s", strings.Join(want, "\n\t"), strings.Join(got, "\n\t"))
	}
	return nil
}
