package ambient

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/ambient/internal/tripwire"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// MeshDataplane adds pods to the mesh and removes them: the rules inside each
// pod, the proxy's listeners, and the host's rules for kubelet probes. It knows
// nothing of Kubernetes. Calls for different pods may run concurrently.
type MeshDataplane struct {
	args     *AmbientArgs
	rules    *redirect.Redirector
	zds      *ztunnelapi.Server
	probes   *probeSet
	host     *netns.NS
	hostSync hostSync
	// bell rings for the wires of all pods.
	bell *tripwire.Bell
	// seesUDP is false on a kernel that cannot list UDP sockets, where their absence says nothing.
	seesUDP bool
}

// meshPod is what the data plane needs to know of a pod. The caller owns netns.
type meshPod struct {
	ztunnelapi.Workload
	netns   *podNetns
	capture redirect.Config
	// probePorts are those on which the node skips the proxy.
	probePorts []uint16
}

// errPending marks the failures that leave a pod captured.
var errPending = codedError{status.NotServed, errors.New("captured, but not in service")}

func newMeshDataplane(args *AmbientArgs, onProxyChange func()) (*MeshDataplane, error) {
	host, err := openHost(args.HostNetns)
	if err != nil {
		return nil, err
	}
	probePorts := map[string][]uint16{}
	config := redirect.HostConfig{ProbeIPv4: args.ProbeIPv4, BranchENI: args.BranchENIProbes, ProcDir: args.ProcDir, Ports: func(uid string) []uint16 { return probePorts[uid] }}
	if args.IPv6 {
		config.ProbeIPv6 = args.ProbeIPv6
	}
	hostRules, err := redirect.NewHost(host, config)
	if err != nil {
		return nil, errors.Join(err, host.Close())
	}
	rules, err := redirect.New(args.Backend)
	if err != nil {
		return nil, errors.Join(err, hostRules.Close(), host.Close())
	}
	bell, err := tripwire.NewBell()
	if err != nil {
		return nil, errors.Join(err, rules.Close(), hostRules.Close(), host.Close())
	}
	return &MeshDataplane{
		bell:    bell,
		args:    args,
		rules:   rules,
		host:    host,
		seesUDP: tripwire.SeesUDP(),
		probes:  &probeSet{rules: hostRules, owners: map[netip.Addr]string{}, ports: probePorts},
		zds:     ztunnelapi.NewServer(ztunnelapi.ServerConfig{Path: args.ZDSSocket, Logger: args.Logger, OnChange: onProxyChange}),
	}, nil
}

// openHost opens the node's netns, which is the agent's own unless path names another.
func openHost(path string) (*netns.NS, error) {
	if path != "" {
		if other, err := netns.Open(path); !errors.Is(err, netns.ErrHost) {
			return other, err
		}
	}
	return netns.Host()
}

// Backend returns the backend that captures newly enrolled pods.
func (d *MeshDataplane) Backend() redirect.Backend { return d.rules.Backend() }

// Proxies returns the number of connected proxies.
func (d *MeshDataplane) Proxies() int { return d.zds.Proxies() }

func (d *MeshDataplane) hostHasIPv6() bool {
	fd, err := d.host.Socket(unix.AF_INET6, unix.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	unix.Close(fd)
	host, err := d.rules.Inspect(d.host)
	return err != nil || host.IPv6
}

// serveProxies serves ZDS until ctx ends. A proxy's first snapshot stops it in every
// pod that is left out, so each captured pod must have been kept or served by now.
func (d *MeshDataplane) serveProxies(ctx context.Context) error { return d.zds.Run(ctx) }

// waitForChange reports whether some pod's wire had tripped before ctx ended.
func (d *MeshDataplane) waitForChange(ctx context.Context) bool { return d.bell.Wait(ctx) }

func (d *MeshDataplane) waitForProxy(ctx context.Context) error { return d.zds.WaitForProxy(ctx) }
func (d *MeshDataplane) hasProxy() bool                         { return d.zds.Synced() }
func (d *MeshDataplane) healthy() error                         { return d.zds.Healthy() }

// keep leaves a pod with the proxy and the probes that an earlier agent gave it.
func (d *MeshDataplane) keep(uid string, ips []netip.Addr, probePorts []uint16) {
	d.zds.Keep(uid)
	d.probes.seed(uid, ips, probePorts)
}

// capture serves a pod and writes its rules. The rules go in last, so that a running
// pod's first redirected connection finds a listener, and its probes never miss.
//
// With no proxy the pod is captured all the same, and fails closed. The
// exception is a running pod that the proxy refuses: capture would cut it off for good.
func (d *MeshDataplane) capture(ctx context.Context, pod meshPod, running bool) error {
	interfaces := pod.netns.listInterfaces()
	unserved := d.serve(ctx, pod)
	if refusal, refused := errors.AsType[*ztunnelapi.RefusedError](unserved); refused && running {
		d.release(ctx, pod.UID)
		return codedError{status.NotServed, fmt.Errorf("not captured: %w", refusal)}
	}
	if err := d.rules.Apply(pod.netns.NS, pod.capture); err != nil {
		return fmt.Errorf("write capture rules: %w", err)
	}
	pod.netns.written, pod.netns.interfaces = &pod.capture, interfaces
	return unserved
}

// serve does everything for a pod but its rules, and no I/O if all is done.
func (d *MeshDataplane) serve(ctx context.Context, pod meshPod) error {
	err := d.probes.add(pod.UID, pod.netns.ips, pod.probePorts)
	if d.zds.Served(pod.UID) != nil {
		err = errors.Join(err, d.zds.Add(ctx, pod.Workload, pod.netns.File()), d.sharePorts(pod))
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errPending, err)
	}
	return nil
}

func (d *MeshDataplane) sharePorts(pod meshPod) error { return d.rules.SharePorts(pod.netns.NS) }

// reopen makes the proxy start afresh in a pod. An add alone would not:
// a proxy acknowledges a pod that it knows without looking at it.
func (d *MeshDataplane) reopen(ctx context.Context, pod meshPod) error {
	if err := d.zds.Delete(ctx, pod.UID); err != nil {
		return fmt.Errorf("%w: %w", errPending, err)
	}
	if err := d.serve(ctx, pod); err != nil {
		return err
	}
	return d.checkListeners(pod)
}

func (d *MeshDataplane) resetConnection(pod meshPod, socket netns.Socket) error {
	if err := pod.netns.Reset(socket); err != nil {
		return fmt.Errorf("reset a connection that predates enrolment: %w", err)
	}
	return nil
}

func (d *MeshDataplane) close() error {
	return errors.Join(d.rules.Close(), d.probes.rules.Close(), d.bell.Close(), d.host.Close())
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[*ztunnelapi.RefusedError](err)
	return refused
}
