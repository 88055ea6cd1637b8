//go:build linux

package agentbench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// pod is an API object and its sandbox.
type pod struct {
	*corev1.Pod
	ip        string
	netnsPath string
	netns     *netns.NS
	listeners []int
}

// createPod makes a pod that is bound to the node, and its sandbox as the
// primary CNI leaves it.
func (n *node) createPod(ctx context.Context) (*pod, error) {
	n.created++
	name := fmt.Sprint("pod-", n.created)
	p := &pod{ip: fmt.Sprintf("10.244.%d.%d", n.created/250, 2+n.created%250), netnsPath: filepath.Join(netnsDir, name)}
	var err error
	p.Pod, err = n.api.Pods(n.namespace).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": "web"}},
		Spec:       corev1.PodSpec{NodeName: n.nodeName(), Containers: []corev1.Container{{Name: "web", Image: "web"}}},
	}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	if p.netns, err = netns.New(); err != nil {
		return nil, err
	}
	if err := errors.Join(p.netns.Mount(p.netnsPath), addVeth(name, "eth0", p.netns), configureLink(name, "")); err != nil {
		return nil, err
	}
	return p, p.netns.Do(func() error {
		return errors.Join(configureLink("lo", ""), configureLink("eth0", p.ip+"/32"), p.listenAsProxy())
	})
}

// listenAsProxy opens a proxy's ports ahead of time, which keeps that cost out
// of the figures. Our agent checks that they are there.
func (p *pod) listenAsProxy() error {
	open := func(kind int, port uint16, backlog int) error {
		fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		p.listeners = append(p.listeners, fd)
		return errors.Join(sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_MARK, redirect.ProxyMark),
			sock.Listen(fd, netip.AddrPortFrom(netip.IPv4Unspecified(), port), false, backlog))
	}
	err := open(unix.SOCK_DGRAM, redirect.DNSPort, 0)
	for _, port := range []uint16{redirect.OutboundPort, redirect.InboundPort, redirect.HBONEPort, redirect.DNSPort} {
		err = errors.Join(err, open(unix.SOCK_STREAM, port, 1))
	}
	return err
}

// runPod gives a pod a process and reports it as running.
func (n *node) runPod(ctx context.Context, p *pod) error {
	container := exec.Command("sleep", "infinity")
	if err := p.netns.Do(container.Start); err != nil {
		return err
	}
	// istio-cni finds a pod by its processes' cgroup. Covering that file in the
	// node's own /proc spares the machine's cgroup tree.
	cgroup := filepath.Join("/tmp", p.Name)
	if err := errors.Join(
		os.WriteFile(cgroup, fmt.Appendf(nil, "0::/kubepods/besteffort/pod%s/%s\n", p.UID, strings.Repeat("0", 64)), 0o444),
		unix.Mount(cgroup, fmt.Sprintf("/proc/%d/cgroup", container.Process.Pid), "", unix.MS_BIND, "")); err != nil {
		return err
	}
	p.Status.Phase, p.Status.PodIP, p.Status.PodIPs = corev1.PodRunning, p.ip, []corev1.PodIP{{IP: p.ip}}
	_, err := n.api.Pods(n.namespace).UpdateStatus(ctx, p.Pod, metav1.UpdateOptions{})
	return err
}

func (n *node) deletePod(ctx context.Context, p *pod) error {
	for _, fd := range p.listeners {
		unix.Close(fd)
	}
	return errors.Join(
		unix.Unmount(p.netnsPath, unix.MNT_DETACH), os.Remove(p.netnsPath), p.netns.Close(),
		n.api.Pods(n.namespace).Delete(ctx, p.Name, *metav1.NewDeleteOptions(0)))
}

// standIn is a proxy that only notes which pods it was given.
type standIn struct{ given sync.Map }

func (s *standIn) AddWorkload(w ztunnelapi.Workload, netns *os.File) error {
	s.given.Store(w.UID, true)
	return netns.Close()
}

func (s *standIn) DeleteWorkload(uid string)       { s.given.Delete(uid) }
func (s *standIn) RetainWorkloads(map[string]bool) {}

// checkServed keeps an agent that skips the work from looking fast.
func (s *standIn) checkServed(p *pod) error {
	if _, ok := s.given.Load(string(p.UID)); !ok {
		return fmt.Errorf("the agent reported success for %s, but did not give it to the proxy", p.Name)
	}
	return nil
}
