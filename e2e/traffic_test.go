//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestLabelEncryptsRunningPodsAndUnlabelRestoresThem(t *testing.T) {
	c := useMesh(t)
	checkLabelAndUnlabel(c)
	c.checkPermissions()
}

// The agent's container has a read-only /proc/sys.
func TestTheAgentSetsAPodsSysctlAndRestoresIt(t *testing.T) {
	if os.Getenv("AMBIENTD_TEST_BACKEND") == "ebpf" {
		t.Skip("only nftables needs it")
	}
	a := useMesh(t).newApp()
	for _, want := range []string{"0\n", "1\n"} {
		a.label(want == "0\n")
		a.await("ip_early_demux to be "+want, func() error {
			out, err := a.exec(a.server, "files", "/proc/sys/net/ipv4")
			var settings map[string]string
			if err == nil {
				err = json.Unmarshal([]byte(out), &settings)
			}
			if got := settings["ip_early_demux"]; err == nil && got != want {
				err = fmt.Errorf("it is %q", got)
			}
			return err
		})
	}
}

// checkLabelAndUnlabel is the main job, for whichever parts are installed.
func checkLabelAndUnlabel(c *cluster) {
	a := c.newApp()
	checkNoRestart := c.keepRunning(a.namespace, "app in (server,client)")
	a.checkPlaintext()

	stopLoad := a.load()
	a.label(true)
	a.awaitEnrolled(true)
	if t := stopLoad(); t.Broken > 0 {
		c.fatalf("enrolment broke open connections: %+v", t)
	}
	a.awaitTunnel()
	checkMeshTraffic(a)

	a.label(false)
	a.awaitEnrolled(false)
	a.checkPlaintext()
	checkNoRestart()
}

// checkMeshTraffic reaches an enrolled app in every way, under STRICT mTLS.
func checkMeshTraffic(a *app) {
	service, err := a.Client.CoreV1().Services(a.namespace).Get(a.ctx, "server", metav1.GetOptions{})
	a.must(err)
	a.requireMTLS()

	stopSniff := a.sniff()
	targets := []string{net.JoinHostPort(service.Spec.ClusterIP, "80"), "server:80", "server." + a.namespace + ".svc.cluster.local:80"}
	for _, ip := range a.server.Status.PodIPs {
		targets = append(targets, net.JoinHostPort(ip.IP, "8080"))
	}
	for _, target := range targets {
		a.must(a.call(a.client, target))
	}
	// A new pod turns ready only if its kubelet's probe gets past the policy.
	a.create("near", a.node1, "serve", "server:80")
	a.create("far", a.node2, "serve", "server:80")
	a.awaitPod("near")
	a.awaitPod("far")
	a.must(stopSniff().encrypted())

	out, err := a.exec(a.client, "lookup", "server")
	a.must(err)
	if !slices.Contains(strings.Fields(out), service.Spec.ClusterIP) {
		a.fatalf("server resolves to %q, want %s", out, service.Spec.ClusterIP)
	}
	// Only the cluster's DNS server can say that a name does not exist.
	if _, err := a.exec(a.client, "lookup", "absent."+a.namespace+".svc.cluster.local."); !strings.Contains(fmt.Sprint(err), "no such host") {
		a.fatalf("looking up a name that does not exist: %v", err)
	}
	a.checkNoProbeFailed()
}

func TestPolicyClosesAndReopensAPort(t *testing.T) {
	a := useMesh(t).newMeshApp()
	policy := func(account string) string {
		return fmt.Sprintf(`{"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
			"metadata": {"name": "callers", "namespace": %[1]q},
			"spec": {"rules": [{"from": [{"source": {"principals": ["cluster.local/ns/%[1]s/sa/%[2]s"]}}]}]}}`, a.namespace, account)
	}
	a.must(a.Apply(a.ctx, policy("another")))
	a.await("the call to be denied", func() error { return a.refused(a.client, "server:80") })
	a.must(a.Apply(a.ctx, policy("default")))
	a.await("the call to be allowed", func() error { return a.call(a.client, "server:80") })
	a.checkPermissions()
}
