package scenario

import (
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/control/authn"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

// NewRoot returns a root, and a directory that plugs it into control or istiod.
func NewRoot(t *testing.T) (root *certificates.Cert, dir string) {
	root = certificates.NewRoot("root")
	return root, setup.WriteFiles(t, t.TempDir(), root.Files())
}

// InSandbox starts a mesh that reads the manifests as files. Of peers, it can
// have ztunnel at either end.
func InSandbox(t *testing.T, peers Peers) Mesh {
	proxies := map[string]sandbox.Program{TunedNode: {Env: TunedEnv()}}
	for node, peer := range map[string]Peers{ClientNode: ZtunnelClient, ServerNode: ZtunnelServer} {
		if peers&peer != 0 {
			proxies[node] = harness.Ztunnel(t)
		}
	}
	root, cacerts := NewRoot(t)
	m := harness.Up(t, harness.Options{
		Manifests: Manifests(), NodeProxy: proxies,
		Control: sandbox.Program{Args: []string{"--cacerts", cacerts}},
	})
	return Mesh{
		Mesh: m, Peers: peers, Root: root,
		Replace: func(t *testing.T, file, manifests string) { m.For(t).Apply(file, manifests) },
		ControlEnv: func(t *testing.T, pod string) []string {
			namespace, name, _ := strings.Cut(pod, "/")
			token, err := authn.MintToken(m.For(t).Info().ClusterState, authn.Caller{Namespace: namespace, ServiceAccount: name, Pod: name}, time.Hour)
			if err != nil {
				t.Fatal(err)
			}
			return ControlEnv(sandbox.ControlAddr, root, token)
		},
	}
}

// ControlEnv returns the variables that point a proxy at a control plane.
func ControlEnv(address string, root *certificates.Cert, token string) []string {
	env := []string{"AUTH_TOKEN=" + token}
	for _, server := range []string{"XDS", "CA"} {
		env = append(env, server+"_ADDRESS="+address, server+"_ROOT_CA="+string(root.RootPEM()), "ALT_"+server+"_HOSTNAME=istiod.istio-system.svc")
	}
	return env
}
