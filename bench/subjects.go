package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/ambientd/ambientd/bench/internal/agentbench"
	"github.com/ambientd/ambientd/internal/sandbox"
)

const (
	baselineSubject  = "none"
	referenceSubject = "ztunnel"
	referenceAgent   = "istio-cni"
)

// subject is a way to carry a connection between two pods.
type subject struct {
	name, about string
	// missing says why it cannot run here.
	missing error
	// onRequest has it run only if -subjects names it.
	onRequest bool

	// A mesh has a backend and a proxy on each node.
	backend string
	proxy   sandbox.Program
	// A pair has a forwarder in each pod, which this starts.
	forwarder func(ctx context.Context, t *testbed, pod string, routes []route) (pid int, err error)
	// agent is what the agent section runs. With onlyAgent, no other section applies.
	agent     *agentbench.Agent
	onlyAgent bool
}

func (s subject) isMesh() bool { return s.backend != "" }

// isOwnProxy leaves out the subjects that differ from another only in capture.
func (s subject) isOwnProxy() bool { return s.backend == "nftables" }

func allSubjects(o *options) []subject {
	proxy := func(path string, env ...string) sandbox.Program {
		return sandbox.Program{Path: path, Env: slices.Concat([]string{
			"ZTUNNEL_WORKER_THREADS=" + strconv.Itoa(o.threads), "RUST_LOG=" + o.logLevel,
		}, o.proxyEnv, env)}
	}
	unless := func(ok bool, why string) error {
		if ok {
			return nil
		}
		return errors.New(why)
	}
	ztunnel, istioCNI := os.Getenv("ZTUNNEL_BIN"), os.Getenv("ISTIO_CNI_DIR")
	noIstioCNI := unless(istioCNI != "", "ISTIO_CNI_DIR is not set")
	subjects := []subject{
		{name: baselineSubject, about: "no mesh"},
		{name: "relay", about: "a plain TCP relay in each pod, without TLS", forwarder: startRelay},
		{name: "haproxy", about: "HAProxy in each pod, with mutual TLS between them", forwarder: startHAProxy, missing: findPrograms("haproxy")},
		{name: referenceSubject, about: "Istio's proxy, with nftables capture", backend: "nftables", proxy: proxy(ztunnel),
			missing: unless(ztunnel != "", "ZTUNNEL_BIN is not set")},
		{name: "ambientd", about: "our proxy, with nftables capture", backend: "nftables", proxy: proxy(""),
			agent: new(agentbench.Ambientd(o.binaries, "--backend=nftables"))},
		{name: "ambientd-ebpf", about: "our proxy, with eBPF capture", backend: "ebpf", proxy: proxy(""),
			agent: new(agentbench.Ambientd(o.binaries, "--backend=ebpf")), missing: unless(os.Geteuid() == 0, "it needs root")},
		{name: "no-flows", about: "ambientd, recording no flows", backend: "nftables", proxy: proxy("", "MAX_FLOWS=0"), onRequest: true},
		{name: referenceAgent, about: "Istio's agent, with iptables, its default", onlyAgent: true,
			agent: new(agentbench.Istio(istioCNI, false)), missing: noIstioCNI},
		{name: "istio-cni-nft", about: "Istio's agent, with nftables", onlyAgent: true,
			agent: new(agentbench.Istio(istioCNI, true)), missing: noIstioCNI},
	}
	if o.otherProxy != "" {
		subjects = append(subjects, subject{name: "other", about: o.otherProxy, backend: "nftables", proxy: proxy(o.otherProxy)})
	}
	return subjects
}

// chooseSubjects keeps the subjects that -subjects names, or all that can run.
func chooseSubjects(o *options) ([]subject, error) {
	all := allSubjects(o)
	for _, name := range o.subjects {
		if !slices.ContainsFunc(all, func(s subject) bool { return s.name == name }) {
			return nil, fmt.Errorf("there is no subject %q: see -list", name)
		}
	}
	var chosen []subject
	for _, s := range all {
		switch named := slices.Contains(o.subjects, s.name); {
		case !named && (len(o.subjects) > 0 || s.onRequest):
		case s.missing == nil:
			chosen = append(chosen, s)
		case named:
			return nil, fmt.Errorf("subject %s: %w", s.name, s.missing)
		default:
			note("Leaving out the subject %s: %v.", s.name, s.missing)
		}
	}
	return chosen, nil
}
