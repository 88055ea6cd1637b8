package ambient

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/ambientd/ambientd/ambient/internal/tripwire"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// reading is what a pod's netns and the proxy show. A field is read only if those before it leave it a part in the plan.
type reading struct {
	rules rulesState
	// damage describes rulesDamaged.
	damage string
	// legacy says that istio-cni's legacy iptables rules are in the netns.
	legacy bool
	// takenPort is one of the proxy's ports on which the application listens, or 0.
	takenPort         uint16
	served, listening bool
	// carrying says that connections of a non-member pass through the proxy.
	carrying bool
	// err is why the reading stops short.
	err error
}

type rulesState int

const (
	rulesUnread   rulesState = iota
	rulesAbsent              // nobody captures the pod
	rulesIstio               // istio-cni does, and we do not
	rulesOutdated            // ours, but from another process, or for other settings or interfaces
	rulesLeaving             // this process has made them capture nothing new
	rulesDamaged             // someone has changed what this process wrote
	rulesCorrect
)

func unreadable(what string, err error) error {
	if err == nil {
		return nil
	}
	return codedError{status.Unreadable, fmt.Errorf("%s: %w", what, err)}
}

func portTaken(port uint16) error {
	return codedError{status.PortTaken, fmt.Errorf("the application listens on port %d, which the proxy needs; move it to another port", port)}
}

// read looks into a pod. Of a non-member it reads only what leaving depends on, unless legacy rules keep it in the mesh.
func (d *MeshDataplane) read(pod meshPod, member bool) (r reading) {
	ns := pod.netns
	if !member || ns.written == nil {
		r = d.readCapturer(ns)
		switch {
		case r.err != nil:
			return r
		case !member && !r.legacy:
			return readLeaver(ns, r)
		}
	}
	if ns.written != nil {
		r.rules, r.damage, r.err = d.compareRules(pod)
	}
	r.served = d.zds.Served(pod.UID) == nil
	if r.rules == rulesAbsent || r.rules == rulesCorrect && r.served {
		var ports redirect.Ports
		ports, r.err = readPorts(ns)
		r.listening = d.complete(ports, pod.capture)
		if len(ports.Conflicts) > 0 {
			r.takenPort = ports.Conflicts[0].Local.Port()
		}
	}
	return r
}

func (d *MeshDataplane) readCapturer(ns *podNetns) reading {
	held, err := d.rules.Inspect(ns.NS)
	switch {
	case err != nil:
		return reading{err: unreadable("read the pod's rules", err)}
	case held.Backend != "":
		return reading{rules: rulesOutdated, legacy: held.IstioLegacy}
	case held.Istio || held.IstioLegacy:
		return reading{rules: rulesIstio, legacy: held.IstioLegacy}
	}
	return reading{rules: rulesAbsent}
}

// readLeaver takes a failure to list sockets for their absence, so that it cannot keep a pod in the mesh.
func readLeaver(ns *podNetns, r reading) reading {
	if r.rules == rulesOutdated {
		ports, _ := readPorts(ns)
		carried, _ := redirect.Carrying(ns.NS)
		r.listening, r.carrying = len(ports.Proxy) > 0, carried.Open()
	}
	return r
}

// compareRules compares the kernel's rules with those last written, and those with the ones now wanted.
func (d *MeshDataplane) compareRules(pod meshPod) (state rulesState, damage string, err error) {
	if pod.netns.written.Leaving {
		return rulesLeaving, "", nil
	}
	err = d.rules.Verify(pod.netns.NS, *pod.netns.written)
	switch {
	case errors.Is(err, redirect.ErrOutgrown), errors.Is(err, redirect.ErrDrift) && d.lagsItsInterfaces(pod.netns):
		return rulesOutdated, "", nil
	case errors.Is(err, redirect.ErrDrift):
		return rulesDamaged, err.Error(), nil
	case err != nil:
		return rulesUnread, "", unreadable("read the pod's rules", err)
	case !reflect.DeepEqual(*pod.netns.written, pod.capture):
		return rulesOutdated, "", nil
	}
	return rulesCorrect, "", nil
}

// lagsItsInterfaces tells a pod's own doing from drift. eBPF programs attach to
// each interface, so one that Multus or the pod adds later has none yet.
func (d *MeshDataplane) lagsItsInterfaces(ns *podNetns) bool {
	held, err := d.rules.Inspect(ns.NS)
	return err == nil && held.Backend == redirect.EBPF && ns.listInterfaces() != ns.interfaces
}

// check returns nil if the pod has the rules that it should, and the proxy has accepted it and listens in it.
func (d *MeshDataplane) check(pod meshPod) error {
	if err := d.rules.Verify(pod.netns.NS, pod.capture); err != nil {
		return err
	}
	if err := d.zds.Served(pod.UID); err != nil {
		return err
	}
	return d.checkListeners(pod)
}

func (d *MeshDataplane) checkListeners(pod meshPod) error {
	ports, err := readPorts(pod.netns)
	if err == nil && !d.complete(ports, pod.capture) {
		return errNotListening
	}
	return err
}

func readPorts(ns *podNetns) (redirect.Ports, error) {
	ports, err := redirect.Listening(ns.NS)
	return ports, unreadable("list the pod's listeners", err)
}

// complete reports whether the proxy has every socket that c sends traffic to.
func (d *MeshDataplane) complete(ports redirect.Ports, c redirect.Config) bool {
	// The only UDP port that Listening lists is that of DNS.
	isUDP := func(s netns.Socket) bool { return s.Protocol == netns.UDP }
	return ports.Ready(c) && (!c.DNS || !d.seesUDP || slices.ContainsFunc(ports.Proxy, isUDP))
}

// surelyListening is a cheap form of checkListeners, in which any doubt gives false.
func (d *MeshDataplane) surelyListening(ns *podNetns) bool {
	tcp, udp := []uint16{redirect.OutboundPort, redirect.HBONEPort}, []uint16{}
	if !ns.written.Ingress {
		tcp = append(tcp, redirect.InboundPort)
	}
	if ns.written.DNS {
		tcp = append(tcp, redirect.DNSPort)
	}
	if ns.written.DNS && d.seesUDP {
		udp = append(udp, redirect.DNSPort)
	}
	return tripwire.Listens(ns.NS, redirect.ProxyMark, redirect.MarkMask, tcp, udp)
}

// oldConnections lists the pod's connections that predate its rules.
func (d *MeshDataplane) oldConnections(pod meshPod) ([]redirect.OldConnection, error) {
	sockets, err := redirect.OldConnections(pod.netns.NS, pod.capture)
	return sockets, unreadable("list the pod's connections", err)
}

// report fills in what the proxy and the kernel hold for a pod, and returns what is wrong.
func (d *MeshDataplane) report(pod meshPod, report *status.Pod) []error {
	report.Served = d.zds.Served(pod.UID) == nil
	if pod.netns == nil {
		return nil
	}
	report.Netns, report.IPs = pod.netns.String(), pod.netns.ips
	held, err := d.rules.Inspect(pod.netns.NS)
	if err != nil {
		return []error{unreadable("read the pod's rules", err)}
	}
	report.Backend, report.NeedsRestart = string(held.Backend), held.IstioLegacy

	ports, err := readPorts(pod.netns)
	faults := []error{err}
	report.Listening = d.complete(ports, pod.capture)
	for _, socket := range ports.Proxy {
		report.Listeners = append(report.Listeners, fmt.Sprint(socket.Protocol, " ", socket.Local))
	}
	slices.Sort(report.Listeners)
	report.Listeners = slices.Compact(report.Listeners)
	if report.Membership.Member && !report.Listening && len(ports.Conflicts) > 0 {
		faults = append(faults, portTaken(ports.Conflicts[0].Local.Port()))
	}
	if held.IstioLegacy {
		faults = append(faults, codedError{status.LegacyRules, errors.New(needsRestart)})
	}
	if held.Backend == "" {
		report.Rules = status.RulesAbsent
		return faults
	}

	pod.capture.Leaving = report.State == status.StateLeaving
	if !pod.capture.Leaving {
		faults = append(faults, d.reportConnections(pod, report))
	}

	err = d.rules.Verify(pod.netns.NS, pod.capture)
	if errors.Is(err, redirect.ErrDrift) {
		report.Rules = status.RulesDiffer
		return append(faults, codedError{status.Drifted, err})
	}
	if err == nil {
		report.Rules = status.RulesCorrect
	}
	return append(faults, unreadable("read the pod's rules", err))
}

func (d *MeshDataplane) reportConnections(pod meshPod, report *status.Pod) error {
	sockets, err := d.oldConnections(pod)
	if err != nil {
		return err
	}
	report.PlaintextConnections = len(sockets)
	for _, socket := range sockets[:min(len(sockets), status.MaxPlaintext)] {
		report.Plaintext = append(report.Plaintext, status.Connection{Local: socket.Local, Remote: socket.Remote})
	}
	holds, err := d.rules.Holds(pod.netns.NS)
	report.EarlyConnect = err == nil && !holds && report.Listening
	return unreadable("read the pod's queues", err)
}

// tellsKubelet says why the node's rules cannot tell the kubelet from a hostNetwork pod, if they cannot.
func (d *MeshDataplane) tellsKubelet() error { return d.probes.rules.TellsPodsApart() }
