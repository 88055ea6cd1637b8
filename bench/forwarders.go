package main

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/sandbox"
)

// route is one port of a forwarder.
type route struct{ from, to netip.AddrPort }

// startForwarders puts a forwarder in each pod, if the subject is a pair. The
// client's listens on loopback, and a server's on its pod's address.
func (t *testbed) startForwarders() error {
	if t.forwarder == nil {
		return nil
	}
	routes := map[string][]route{}
	for _, p := range paths {
		for _, port := range serverPorts {
			middle := netip.AddrPortFrom(t.servers[p], p.offset+port)
			routes[clientPod] = append(routes[clientPod], route{t.address(p, port), middle})
			routes[p.server] = append(routes[p.server], route{middle, netip.AddrPortFrom(loopback, port)})
		}
	}
	ctx, cancel := context.WithCancel(t.life)
	t.forwarders = map[string]int{}
	t.stopForwarders = func() {
		cancel()
		for _, pid := range t.forwarders {
			for syscall.Kill(pid, 0) == nil && sleep(t.life, 10*time.Millisecond) == nil {
			}
		}
	}
	for pod, routes := range routes {
		pid, err := t.forwarder(ctx, t, pod, routes)
		if err != nil {
			return err
		}
		t.forwarders[pod] = pid
	}
	return nil
}

func startRelay(ctx context.Context, t *testbed, pod string, routes []route) (int, error) {
	var args []string
	for _, r := range routes {
		args = append(args, r.from.String()+"="+r.to.String())
	}
	command := roleCommand("relay", args...)
	command.Env = append(command.Env, "GOMAXPROCS="+strconv.Itoa(t.options.threads))
	return t.daemon(ctx, pod, command)
}

func startHAProxy(ctx context.Context, t *testbed, pod string, routes []route) (int, error) {
	rootFile, pairFile := filepath.Join(t.dir, "root.pem"), filepath.Join(t.dir, "pair.pem")
	if _, err := os.Stat(pairFile); err != nil {
		root, pair := newCertificates()
		for file, content := range map[string][]byte{rootFile: root, pairFile: pair} {
			if err := os.WriteFile(file, content, 0o600); err != nil {
				return 0, err
			}
		}
	}

	var config strings.Builder
	fmt.Fprintf(&config, `global
  nbthread %d
  maxconn %d
  tune.bufsize 65536
defaults
  mode tcp
  timeout connect 30s
  timeout client 1h
  timeout server 1h
`, t.options.threads, t.options.connections+200)
	tls := fmt.Sprintf(" ssl crt '%s' ca-file '%s' verify required ssl-min-ver TLSv1.3 ciphersuites TLS_AES_128_GCM_SHA256", pairFile, rootFile)
	bind, server := tls, ""
	if pod == clientPod {
		bind, server = "", tls
	}
	for _, r := range routes {
		fmt.Fprintf(&config, "listen port%d\n  bind %s%s\n  server next %s%s\n", r.from.Port(), r.from, bind, r.to, server)
	}
	file := filepath.Join(t.dir, fileName(pod)+".cfg")
	if err := os.WriteFile(file, []byte(config.String()), 0o600); err != nil {
		return 0, err
	}
	return t.daemon(ctx, pod, sandbox.Command{Args: []string{"haproxy", "-db", "-f", file}})
}
