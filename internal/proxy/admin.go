package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/ambientd/ambientd/internal/mesh/dump"
	"github.com/ambientd/ambientd/internal/proxy/admin"
)

func (p *Proxy) serveAdmin(ctx context.Context, quit func()) error {
	var opened []net.Listener
	var failed error
	listen := func(host string, port uint16) net.Listener {
		l, err := net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		if err == nil {
			opened = append(opened, l)
		} else if host != "::1" { // loopback need not have IPv6
			failed = errors.Join(failed, err)
		}
		return l
	}
	listeners := admin.Listeners{Metrics: listen("", p.config.MetricsPort), Health: listen("", p.config.HealthPort)}
	for _, host := range []string{"127.0.0.1", "::1"} {
		l := listen(host, p.config.AdminPort)
		if l != nil {
			listeners.Admin = append(listeners.Admin, l)
		}
	}
	if failed != nil {
		for _, l := range opened {
			l.Close()
		}
		return fmt.Errorf("opening the proxy's HTTP ports: %w", failed)
	}
	return admin.New(admin.Options{
		Config: p.config, Store: p.store, Logs: p.logs, Traffic: p.traffic, Flows: p.flows, Registry: p.registry,
		Certificates: p.certs.Dump, Pods: p.dumpPods, Disconnected: p.disconnected,
		Pending: p.pending, Live: p.live, Quit: quit,
	}).Run(ctx, listeners)
}

// pending names what keeps the proxy from serving its pods. Once it has them it
// needs neither the agent nor control, and must stay ready without them:
// Kubernetes deletes an outdated pod that is not ready, whatever its strategy says.
func (p *Proxy) pending() []string {
	if what := p.waitingFor.Load(); what != nil {
		return []string{*what}
	}
	if agent := p.agent.Load(); agent != nil && !p.hasPodList() {
		if err := agent.Ready(); err != nil {
			return []string{"node agent: " + err.Error()}
		}
	}
	return nil
}

func (p *Proxy) agentConnected() bool {
	agent := p.agent.Load()
	return agent != nil && agent.Ready() == nil
}

func (p *Proxy) disconnected() dump.Disconnected {
	asksAgent := p.agent.Load() != nil
	return dump.Disconnected{Agent: asksAgent && !p.agentConnected(), Control: p.xds != nil && !p.xds.Connected()}
}

// live checks that every event loop still turns.
func (p *Proxy) live(ctx context.Context) error {
	for i, w := range p.workers {
		turned := make(chan struct{})
		w.Post(func() { close(turned) })
		select {
		case <-turned:
		case <-ctx.Done():
			return fmt.Errorf("event loop %d does not answer", i)
		}
	}
	return nil
}

func (p *Proxy) dumpPods() map[string]dump.Pod {
	pods := p.agentPods()
	if p.config.Dedicated {
		pods = p.allPods()
	}
	entries := map[string]dump.Pod{}
	for _, pod := range pods {
		entry := dump.Pod{State: dump.Up, Info: dump.PodInfo{Name: pod.Name, Namespace: pod.Namespace, ServiceAccount: pod.ServiceAccount}}
		var paths []path
		pod.eachShard(func(sh *shard) {
			for c := range sh.conns() {
				if c.record != nil {
					paths = append(paths, c.path)
				}
			}
		})
		for _, path := range paths {
			c := dump.Connection{Source: path.Source, Original: path.Host, Actual: path.Actual, Protocol: path.Protocol.String()}
			if path.Inbound {
				entry.Connections.Inbound = append(entry.Connections.Inbound, c)
			} else {
				c.Original = path.Destination.String()
				entry.Connections.Outbound = append(entry.Connections.Outbound, c)
			}
		}
		entries[pod.UID] = entry
	}
	return entries
}
