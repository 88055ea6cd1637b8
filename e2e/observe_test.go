//go:build e2e

package e2e

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

const tools = "ambientd-e2e"

// observers let the tests look at the nodes of any cluster.
const observers = `
apiVersion: v1
kind: Namespace
metadata:
  name: ` + tools + `
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: observer, namespace: ` + tools + `}
spec:
  selector: {matchLabels: {app: observer}}
  template:
    metadata: {labels: {app: observer}}
    spec:
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: probe
          image: ` + lab.ProbeImage + `
          imagePullPolicy: Never
          securityContext:
            capabilities: {add: [NET_ADMIN, NET_RAW, KILL]}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: conf, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: bin, mountPath: /opt/cni/bin, readOnly: true}
      volumes:
        - {name: conf, hostPath: {path: /etc/cni/net.d}}
        - {name: bin, hostPath: {path: /opt/cni/bin}}
`

func (c *cluster) observer(node string) *corev1.Pod {
	c.t.Helper()
	return c.podOn(node, tools, "app=observer")
}

// cniFiles returns a node's CNI configuration and the names of its plugins.
func (c *cluster) cniFiles(node string) map[string]string {
	c.t.Helper()
	files := map[string]string{}
	for _, dir := range []string{"/etc/cni/net.d", "/opt/cni/bin"} {
		out, err := c.exec(c.observer(node), "files", dir)
		c.must(err)
		c.must(json.Unmarshal([]byte(out), &files))
	}
	return files
}

// watch starts a probe command that runs until told to stop, and then reports.
func watch[Report any](c *cluster, pod *corev1.Pod, args ...string) (stop func() Report) {
	c.t.Helper()
	return watchCommand[Report](c, args[0], c.Command(c.ctx, "kubectl", append([]string{"exec", "-i", "-n", pod.Namespace, pod.Name, "--", "/probe"}, args...)...))
}

func watchCommand[Report any](c *cluster, name string, cmd *exec.Cmd) (stop func() Report) {
	c.t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe()
	c.must(err)
	stdout, err := cmd.StdoutPipe()
	c.must(err)
	c.must(cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	c.t.Cleanup(func() {
		stdin.Close()
		_ = wait() // only a failed test leaves it running
	})
	out := bufio.NewReader(stdout)
	if line, _ := out.ReadString('\n'); line != "ready\n" {
		c.fatalf("probe %s did not start: %v: %s", name, wait(), &stderr)
	}
	return func() (report Report) {
		c.t.Helper()
		stdin.Close()
		if err := errors.Join(json.NewDecoder(out).Decode(&report), wait()); err != nil {
			c.fatalf("probe %s: %v: %s", name, err, &stderr)
		}
		return report
	}
}

// wire is what crossed the server's node.
type wire struct {
	Plaintext      map[string]int
	Tunnel, Missed int
}

func (a *app) sniff() (stop func() wire) {
	a.t.Helper()
	return watch[wire](a.cluster, a.observer(a.node1), "sniff")
}

func (w wire) encrypted() error {
	if len(w.Plaintext) > 0 || w.Tunnel == 0 || w.Missed > 0 {
		return fmt.Errorf("want only tunnelled traffic; packets in plaintext: %v, to port 15008: %d, unseen: %d", w.Plaintext, w.Tunnel, w.Missed)
	}
	return nil
}

// traffic is how the client's connections fared.
type traffic struct {
	Exchanges, Opened, Broken, Refused int
	Errors                             []string
}

// load keeps 20 connections to the server open, half of them idle, and keeps opening new ones.
func (a *app) load() (stop func() traffic) {
	a.t.Helper()
	return watch[traffic](a.cluster, a.client, "load", "server:80", "20")
}

func (t traffic) undisturbed() error {
	if t.Broken > 0 || t.Refused > 0 || t.Exchanges == 0 || t.Opened == 0 {
		return fmt.Errorf("traffic was disturbed: %+v", t)
	}
	return nil
}

// underTraffic fails unless the app's traffic stays whole and encrypted while change runs.
func (a *app) underTraffic(change func()) {
	a.t.Helper()
	stopSniff := a.sniff()
	stopLoad := a.load()
	change()
	t := stopLoad()
	a.must(errors.Join(t.undisturbed(), stopSniff().encrypted()))
	a.t.Logf("%d exchanges on open connections and %d new connections, none failed", t.Exchanges, t.Opened)
}

// checkPlaintext waits for a call that works with no tunnel.
func (a *app) checkPlaintext() {
	a.t.Helper()
	a.await("a call in plaintext", func() error {
		stop := a.sniff()
		err := a.call(a.client, "server:80")
		if w := stop(); err == nil && len(w.Plaintext) == 0 {
			err = errors.New("none was seen on the wire")
		}
		return err
	})
}
