//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/sys/promtext"
	"github.com/ambientd/ambientd/internal/sys/unshare"
)

const (
	vmIP = "10.200.0.77"
	// apiOutage is twice the certificates' lifetime, so no traffic gets through it without renewals.
	apiOutage           = time.Minute
	certificateLifetime = "30s"
)

func TestTrafficOutlivesTheLeaderTheAPIServerAndTheRoot(t *testing.T) {
	c := useLab(t)
	// With one stream to a tunnel, every connection has a handshake and so checks both certificates.
	c.install("proxy.env.SECRET_TTL="+certificateLifetime, "proxy.env.POOL_MAX_STREAMS_PER_CONNECTION=1", "control.service.type=NodePort")
	c.awaitRollout()
	a := c.newMeshApp()
	checkProxies := c.keepRunning(system, proxyPods)
	oldRoot := c.root()
	// kubectl exec would end with the API server, so the probes are started from outside.
	pod := c.processOf(a.client)
	probe := filepath.Join(t.TempDir(), "probe")
	c.must(exec.Command("cp", pod+"/root/probe", probe).Run())
	load := func(netns, address string) (check func()) {
		stop := watchCommand[traffic](c, "load", exec.Command("nsenter", "--net="+netns, probe, "load", address, "6"))
		return func() {
			t.Helper()
			result := stop()
			c.must(result.undisturbed())
			t.Logf("to %s: %d exchanges on open connections and %d new connections, none failed", address, result.Exchanges, result.Opened)
		}
	}
	checkPodToPod := load(pod+"/ns/net", address(a.server))

	awaitNewLeader := c.killLeader()
	vm := a.newVM(probe)
	awaitVM := func() {
		t.Helper()
		c.await("a tunnel to the VM", func() error { return vm.tunnelled("destination", pod+"/ns/net", probe, vmIP+":8080") })
		c.await("a tunnel from the VM", func() error { return vm.tunnelled("source", vm.netns, probe, address(a.server)) })
	}
	stopVM := vm.start("../bin/ambient-proxy", "vm", vm.bundle)
	awaitVM()
	awaitNewLeader()
	c.awaitRollout()
	checkToVM, checkFromVM := load(pod+"/ns/net", vmIP+":8080"), load(vm.netns, address(a.server))

	c.must(c.StopDaemon(c.ctx, lab.Fabric, "kube-apiserver"))
	restartAPI := sync.OnceFunc(c.startAPIServer)
	t.Cleanup(restartAPI)
	saved := map[string]bool{}
	for end := time.Now().Add(apiOutage); time.Now().Before(end); time.Sleep(time.Second) {
		data, err := os.ReadFile(filepath.Join(vm.state, identity.SavedFile))
		c.must(err)
		saved[string(data)] = true
	}
	restartAPI()
	if len(saved) < 3 {
		c.fatalf("the VM had %d certificates during the outage, want several", len(saved))
	}

	t.Log(c.ambientctl("ca", "rotate", "--timeout=5m"))
	c.await("the new root to be published", func() error {
		if root := c.root(); strings.Contains(root, oldRoot) || strings.Count(root, "BEGIN") != 1 {
			return errors.New("the ConfigMap still has the old one")
		}
		return nil
	})
	checkToVM()
	checkFromVM()

	// The bundle's root is now out of date, and its token is gone.
	stopVM()
	c.must(os.Remove(filepath.Join(vm.bundle, "istio-token")))
	vm.start("../bin/ambient-proxy", "vm", vm.bundle)
	awaitVM()
	checkPodToPod()
	checkProxies()
	c.checkPermissions()
}

func (c *cluster) ambientctl(args ...string) string {
	c.t.Helper()
	out, err := c.Command(c.ctx, "../bin/ambientctl", args...).CombinedOutput()
	if err != nil {
		c.fatalf("ambientctl %s: %v\n%s", args, err, out)
	}
	return string(out)
}

func (c *cluster) root() string {
	c.t.Helper()
	return c.kubectl("get", "configmap", "-n", system, "istio-ca-root-cert", "-o", `jsonpath={.data.root-cert\.pem}`)
}

func containerID(pod *corev1.Pod) string {
	_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
	return id
}

// processOf returns the /proc directory of a pod's program.
func (c *cluster) processOf(pod *corev1.Pod) string {
	c.t.Helper()
	files, _ := filepath.Glob("/proc/[0-9]*/cgroup")
	for _, file := range files {
		groups, _ := os.ReadFile(file)
		command, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "cmdline"))
		if strings.Contains(string(groups), containerID(pod)) && strings.Contains(string(command), "serve") {
			return filepath.Dir(file)
		}
	}
	c.fatalf("found no process of %s", pod.Name)
	return ""
}

// killLeader ends the leading replica with no chance to give up its Lease.
func (c *cluster) killLeader() (awaitSuccessor func()) {
	c.t.Helper()
	leading := func(except string) (pod *corev1.Pod) {
		c.t.Helper()
		c.await("a leader", func() error {
			lease, err := c.Client.CoordinationV1().Leases(system).Get(c.ctx, "ambientd-control", metav1.GetOptions{})
			if err != nil || lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == except {
				return errors.Join(err, errors.New("no live replica holds the Lease"))
			}
			pod, err = c.Client.CoreV1().Pods(system).Get(c.ctx, *lease.Spec.HolderIdentity, metav1.GetOptions{})
			return err
		})
		return pod
	}
	leader := leading("")
	_, err := c.exec(c.observer(leader.Spec.NodeName), "kill", containerID(leader))
	c.must(err)
	c.kubectl("delete", "pod", "-n", system, leader.Name, "--now", "--wait=false")
	return func() { c.t.Helper(); leading(leader.Name) }
}

// A machine is a network namespace on the cluster's bridge, with a server on port 8080.
type machine struct {
	*cluster
	netns, bundle, state string
}

func (a *app) newVM(probe string) *machine {
	a.t.Helper()
	vm := &machine{cluster: a.cluster, bundle: a.t.TempDir(), state: a.t.TempDir()}
	server := exec.Command(probe, "serve")
	a.must(unshare.Start(server, syscall.CLONE_NEWNET))
	a.t.Cleanup(func() { _ = server.Process.Kill(); _ = server.Wait() })
	vm.netns = fmt.Sprintf("/proc/%d/ns/net", server.Process.Pid)
	ip := func(netns, commands string) {
		cmd := exec.Command("nsenter", "--net="+netns, "ip", "-batch", "-")
		cmd.Stdin = strings.NewReader(commands)
		if out, err := cmd.CombinedOutput(); err != nil {
			a.fatalf("%s: %v: %s", commands, err, out)
		}
	}
	ip(a.NetNS(), fmt.Sprintf("link add vm%d type veth peer name eth0 netns %[1]d\nlink set vm%[1]d master br0 up\n", server.Process.Pid))
	ip(vm.netns, "link set lo up\nlink set eth0 up\naddr add "+vmIP+"/24 dev eth0\n"+
		"route add 10.244.1.0/24 via 10.200.0.11\nroute add 10.244.2.0/24 via 10.200.0.12\n")

	a.must(a.EnsureNamespace(a.ctx, a.namespace, "legacy"))
	a.must(a.Apply(a.ctx, fmt.Sprintf(`{"apiVersion": "networking.istio.io/v1", "kind": "WorkloadGroup",
		"metadata": {"name": "legacy", "namespace": %q}, "spec": {"template": {"serviceAccount": "legacy"}}}`, a.namespace)))
	service, err := a.Client.CoreV1().Services(system).Get(a.ctx, "ambientd-control", metav1.GetOptions{})
	a.must(err)
	for _, port := range service.Spec.Ports {
		if port.Port == 15012 {
			a.ambientctl("vm", "bundle", a.namespace+"/legacy", "-o", vm.bundle, "--control", a.server.Status.HostIP+":"+strconv.Itoa(int(port.NodePort)),
				"--env", "OUTPUT_CERTS="+vm.state, "--env", "SECRET_TTL="+certificateLifetime, "--env", "POOL_MAX_STREAMS_PER_CONNECTION=1",
				"--env", "RUST_LOG=info,access=off")
		}
	}
	return vm
}

// start runs a program on the machine until the test ends, or until it is killed.
func (vm *machine) start(args ...string) (kill func()) {
	var log strings.Builder
	cmd := exec.Command("nsenter", append([]string{"--net=" + vm.netns}, args...)...)
	cmd.Stdout, cmd.Stderr = &log, &log
	vm.must(cmd.Start())
	kill = sync.OnceFunc(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
	vm.t.Cleanup(func() {
		if kill(); vm.t.Failed() {
			vm.t.Logf("the VM's log:\n%s", log.String()[max(0, log.Len()-8000):])
		}
	})
	return kill
}

// tunnelled makes a call, and checks that the VM's proxy has counted one under mutual TLS in that role.
func (vm *machine) tunnelled(reporter, netns, probe, address string) error {
	if out, err := exec.Command("nsenter", "--net="+netns, probe, "call", address).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	resp, err := vm.HTTPClient().Get("http://" + vmIP + ":15020/metrics")
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if promtext.Parse(string(text)).Sum("istio_tcp_connections_opened_total", "reporter="+reporter, "connection_security_policy=mutual_tls") == 0 {
		return errors.Join(err, errors.New("the call did not go through a tunnel"))
	}
	return nil
}
