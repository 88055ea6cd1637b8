//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

// reportJob calls the database once, and finishes.
const reportJob = `
apiVersion: batch/v1
kind: Job
metadata: {name: report, namespace: %s}
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: report
      restartPolicy: Never
      containers: [{name: probe, image: ` + lab.ProbeImage + `, imagePullPolicy: Never, args: [call, "db:5432"]}]
`

func (a *app) runReport() {
	a.t.Helper()
	a.kubectl("delete", "job", "report", "-n", a.namespace, "--ignore-not-found")
	a.must(a.Apply(a.ctx, fmt.Sprintf(reportJob, a.namespace)))
	a.kubectl("wait", "job/report", "-n", a.namespace, "--for=condition=Complete", "--timeout=2m")
}

// serveOutside runs the probe on the fabric, where it is pay.example and ads.example.
func (c *cluster) serveOutside() {
	dir := c.t.TempDir()
	c.must(lab.Build(c.ctx, dir, "e2e/cmd/probe"))
	server := c.Command(c.ctx, filepath.Join(dir, "probe"), "serve")
	c.must(server.Start())
	c.t.Cleanup(func() { c.must(errors.Join(server.Process.Signal(os.Interrupt), server.Wait())) })
}

func TestTheManualsWalkFromALabelToLeastPrivilege(t *testing.T) {
	const page = "docs/zero-trust.md"
	c := useLab(t)
	c.installFull()
	c.serveOutside()
	a, monitoring := c.newNamespace(), c.newNamespace()
	a.accounts = true
	a.must(a.EnsureNamespace(a.ctx, a.namespace, "report"))
	a.create("db", a.node1, "serve")
	a.create("replica", a.node2, "serve")
	monitoring.create("scraper", a.node2, "serve")
	a.deploy()
	db, replica, scraper, node := a.awaitPod("db"), a.awaitPod("replica"), monitoring.awaitPod("scraper"), a.observer(a.node2)
	a.kubectl("expose", "pod", "db", "-n", a.namespace, "--port=5432", "--target-port=8080")
	nodePort := net.JoinHostPort(a.server.Status.HostIP,
		a.kubectl("expose", "pod", "server", "-n", a.namespace, "--name=front", "--type=NodePort", "--port=8080", "-o=jsonpath={.spec.ports[0].nodePort}"))

	type pair struct {
		from    *corev1.Pod
		command string
		to      string
	}
	try := func(p pair) error { _, err := a.exec(p.from, p.command, p.to); return err }
	page8081 := func(pod *corev1.Pod) string { return "http://" + net.JoinHostPort(pod.Status.PodIP, "8081") }
	observed := []pair{
		{a.client, "load", "server:80"}, {a.server, "load", "db:5432"}, {replica, "hold", "db:5432"},
		{node, "load", nodePort}, {scraper, "load", address(replica)}, {a.server, "load", "pay.example:8080"},
	}
	unobserved := []pair{
		{a.client, "call", "db:5432"}, {db, "call", "server:80"}, {a.server, "call", address(replica)}, {a.server, "call", address(a.client)},
		{a.server, "get", page8081(db)}, {scraper, "get", page8081(replica)}, {scraper, "call", address(db)}, {scraper, "call", address(a.client)},
		{a.client, "call", "pay.example:8080"}, {a.server, "call", "ads.example:8080"}, {a.server, "get", "http://pay.example:8081"},
		{node, "call", address(replica)}, {node, "get", page8081(replica)}, // The second is the port of the kubelet's probe.
	}
	for _, p := range append(observed, unobserved...) {
		p.command = strings.NewReplacer("load", "call", "hold", "call").Replace(p.command)
		a.await(p.from.Name+" to reach "+p.to, func() error { return try(p) })
	}
	var stops []func() traffic
	for _, p := range observed {
		stops = append(stops, watch[traffic](c, p.from, p.command, p.to, "2"))
	}
	stopOld := watch[traffic](c, replica, "hold", "db:5432", "2")

	g := guide{a, t.TempDir()}
	g.run(g.block(page, "ambientctl enroll"), "4 of 4")
	a.runReport()
	g.run(g.block(page, "--to db"), "/replica", "old", "/report", "mTLS")
	g.run(g.block(page, "ambientctl suggest"), "Nothing would break")
	suggestion, err := os.ReadFile(filepath.Join(g.dir, a.namespace+".yaml"))
	a.must(err)
	t.Logf("the suggestion:\n%s", suggestion)
	g.run(g.block(page, "kubectl apply"))
	for _, p := range unobserved {
		a.await(p.from.Name+" to be refused at "+p.to, func() error {
			if err := try(p); !strings.Contains(fmt.Sprint(err), "probe: ") {
				return errors.Join(err, errors.New("it is not refused"))
			}
			return nil
		})
	}
	a.runReport()
	g.run(g.block(page, "ambientctl audit"), "ads.example", "predate the enrolment", "/replica")
	for i, stop := range stops {
		p, report := observed[i], stop()
		if report.Broken > 0 || report.Refused > 0 || report.Exchanges == 0 || (report.Opened > 0) != (p.command == "load") {
			t.Errorf("from %s to %s: %+v", p.from.Name, p.to, report)
		}
	}
	a.checkNoProbeFailed()

	stopNew := watch[traffic](c, replica, "hold", "db:5432", "2")
	g.run(g.block(page, "--reset-existing"))
	if old, tunnelled := stopOld(), stopNew(); old.Broken != 2 || tunnelled.Broken > 0 {
		t.Errorf("the reset must end the old connections, %+v, and no others, %+v", old, tunnelled)
	}
}
