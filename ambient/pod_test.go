package ambient

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

// testPod is a pod whose application greets a client with the client's address.
type testPod struct {
	n                    *testNode
	namespace, name, uid string

	ns          *netns.NS
	ip, gateway netip.Addr
	call        cniserver.Sandbox
}

// createPod puts a pod in the API. It has no sandbox yet.
func (n *testNode) createPod(fullName string, tune ...func(*corev1.Pod)) *testPod {
	p := &testPod{n: n, uid: fmt.Sprintf("00000000-0000-4000-8000-%012d", n.serial.Add(1))}
	p.namespace, p.name, _ = strings.Cut(fullName, "/")
	object := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: p.namespace, Name: p.name, UID: types.UID(p.uid)},
		Spec:       corev1.PodSpec{NodeName: "node", ServiceAccountName: "account", Containers: probedOn([]uint16{8080})},
	}
	for _, f := range tune {
		f(object)
	}
	p.uid = runtimeUID(object)
	n.api.put("pods", object)
	return p
}

// startPod does what a kubelet does, CNI ADD included.
func (n *testNode) startPod(fullName string, tune ...func(*corev1.Pod)) *testPod {
	n.t.Helper()
	p := n.createPod(fullName, tune...).newNetns()
	expect.NoError(n.t, p.add())
	return p.reportRunning()
}

// enrolledPod starts a pod in the mesh and waits for its annotation.
func (n *testNode) enrolledPod(name string, tune ...func(*corev1.Pod)) *testPod {
	n.t.Helper()
	p := n.startPod("mesh/"+name, tune...)
	p.awaitEnrolled()
	return p
}

// runningPod is a pod that the agent was never told of by the plugin.
func (n *testNode) runningPod(fullName string, tune ...func(*corev1.Pod)) *testPod {
	n.t.Helper()
	return n.createPod(fullName, tune...).newNetns().reportRunning()
}

func annotated(key, value string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

func (p *testPod) key() string { return "pods/" + p.namespace + "/" + p.name }

// newNetns gives the pod a new namespace, with its old address if it had one.
func (p *testPod) newNetns() *testPod {
	n, t := p.n, p.n.t
	t.Helper()
	serial := n.serial.Add(1)
	if !p.ip.IsValid() {
		p.gateway = netip.AddrFrom4([4]byte{10, byte(serial >> 8), byte(serial), 1})
		p.ip = p.gateway.Next()
	}
	p.ns = nstest.New(t)
	nstest.Veth(t,
		nstest.End{NS: n.host, Name: fmt.Sprint("veth", serial), Addrs: []string{p.gateway.String() + "/24"}},
		nstest.End{NS: p.ns, Addrs: []string{p.ip.String() + "/24"}, Via: []string{p.gateway.String()}})
	go greet(nstest.Listen(t, p.ns, ":8080"), func(conn net.Conn) string {
		return "app " + conn.RemoteAddr().(*net.TCPAddr).IP.String()
	})
	p.call = cniserver.Sandbox{
		ContainerID: fmt.Sprint("container-", serial), IfName: "eth0", Network: "net", IPs: []netip.Addr{p.ip},
		Netns: nstest.Mount(t, p.ns, n.args.NetnsDir), PodNamespace: p.namespace, PodName: p.name, PodUID: p.uid,
	}
	return p
}

// unmount takes the sandbox out of the runtime's directory. It lives on.
func (p *testPod) unmount() {
	expect.NoError(p.n.t, unix.Unmount(p.call.Netns, unix.MNT_DETACH))
	expect.NoError(p.n.t, os.Remove(p.call.Netns))
}

// destroyNetns ends the sandbox with no CNI DEL, as a reboot does.
func (p *testPod) destroyNetns() {
	p.unmount()
	nstest.Do(p.n.t, p.ns, func() error { return deleteLink("eth0") })
}

func (p *testPod) add() error {
	ctx, cancel := context.WithTimeout(p.n.t.Context(), patience)
	defer cancel()
	return p.n.server.Handlers.Add(ctx, p.call)
}

func (p *testPod) reportRunning() *testPod {
	p.n.api.patch(p.key(), fmt.Sprintf(`{"status":{"phase":"Running","podIP":%q,"podIPs":[{"ip":%[1]q}]}}`, p.ip))
	return p
}

func (p *testPod) annotate(key, value string) {
	p.n.api.patch(p.key(), fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, key, value))
}

func (p *testPod) object() *corev1.Pod {
	var pod corev1.Pod
	p.n.api.get(p.key(), &pod)
	return &pod
}

func (p *testPod) annotation() string { return p.object().Annotations[status.Annotation] }

func (p *testPod) awaitAnnotation(want string) {
	p.n.t.Helper()
	expect.Eventually(p.n.t, fmt.Sprintf("%s is annotated %q", p.name, want), func() bool { return p.annotation() == want })
}

// awaitEnrolled waits for the annotation, and then requires it to be true.
func (p *testPod) awaitEnrolled() {
	p.n.t.Helper()
	p.awaitAnnotation(status.Enabled)
	expect.Equal(p.n.t, p.name+"'s outbound connection", p.dialOut(), outbound)
	expect.Equal(p.n.t, "a probe of "+p.name, p.probe(), probed)
}

// podTables are those of the nftables backend.
const podTables = "ambientd ambientd_zone"

// awaitOutside requires new connections to be plain by the time that the annotation has gone.
func (p *testPod) awaitOutside() {
	p.n.t.Helper()
	p.awaitAnnotation("")
	expect.Equal(p.n.t, p.name+"'s outbound connection", p.dialOut(), direct)
	expect.Eventually(p.n.t, p.name+" has left", func() bool {
		return p.probe() == "app "+p.gateway.String() && (p.n.proxy == nil || !p.n.proxy.serves(p))
	})
}

func (p *testPod) awaitCaptured() {
	p.n.t.Helper()
	expect.Eventually(p.n.t, p.name+" is captured", func() bool { return p.dialOut() == outbound })
}

func (p *testPod) awaitEvent(reason, part string) {
	p.n.t.Helper()
	expect.Eventually(p.n.t, fmt.Sprintf("%s has a %s Event with %q", p.name, reason, part), func() bool {
		return slices.ContainsFunc(p.n.api.messages(p.name, reason), func(m string) bool { return strings.Contains(m, part) })
	})
}

func (p *testPod) report() status.Pod {
	for _, pod := range p.n.server.Status().Pods {
		if pod.UID == p.uid {
			return pod
		}
	}
	return status.Pod{}
}

func (p *testPod) dialOut() string { return greeting(p.ns, "tcp", p.gateway, 9000) }
func (p *testPod) lookUp() string  { return greeting(p.ns, "udp", p.gateway, 53) }
func (p *testPod) probe() string   { return greeting(p.n.host, "tcp", p.ip, 8080) }

// greeting returns the first line that a connection brings, or the error.
func greeting(from *netns.NS, network string, ip netip.Addr, port uint16) string {
	conn, err := nstest.Dial(context.Background(), from, network, netip.AddrPortFrom(ip, port).String())
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	if network == "udp" {
		_, _ = conn.Write([]byte(queryID))
	}
	return readLine(conn)
}

func readLine(conn net.Conn) string {
	_ = conn.SetDeadline(time.Now().Add(patience))
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(line)
}

func editRules(t testing.TB, ns *netns.NS, edit func(*nftables.Conn)) {
	t.Helper()
	conn, err := nftables.New(nftables.WithNetNSFd(ns.FD()))
	expect.NoError(t, err)
	edit(conn)
	expect.NoError(t, conn.Flush())
}

func flushRules(t testing.TB, ns *netns.NS) { editRules(t, ns, (*nftables.Conn).FlushRuleset) }

func tables(t testing.TB, ns *netns.NS) string {
	t.Helper()
	var names []string
	editRules(t, ns, func(conn *nftables.Conn) {
		list, err := conn.ListTables()
		expect.NoError(t, err)
		for _, table := range list {
			names = append(names, table.Name)
		}
	})
	slices.Sort(names)
	return strings.Join(names, " ")
}
