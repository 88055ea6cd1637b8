package proxy

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/proxy/handover"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/ztunnelapi"
)

// handoverTries is how often a handover is begun with a predecessor that lives on.
const handoverTries = 3

// serve gets the proxy its pods, and returns when ctx ends.
func (p *Proxy) serve(ctx context.Context) error {
	if p.xds != nil {
		select {
		case <-p.xds.Ready():
		case <-ctx.Done():
			return nil
		}
	}
	if p.config.Dedicated {
		if err := p.addOwnNamespace(p.config.Workload.Namespace, p.config.Workload.Name, p.config.Workload.ServiceAccount); err != nil {
			return err
		}
		p.waitingFor.Store(nil)
		<-ctx.Done()
		return nil
	}
	if self := p.config.Self; self.Name != "" && self.Namespace != "" && self.ServiceAccount != "" {
		if err := p.addOwnNamespace(self.Namespace, self.Name, self.ServiceAccount); err != nil {
			p.log.Warn("the proxy's own pod cannot be reached through a tunnel", "error", err)
		}
	}
	p.waitFor("node agent")
	predecessor := p.findPredecessor()
	for {
		err := p.serveNode(ctx, predecessor)
		if err != nil || ctx.Err() != nil {
			return err
		}
		// Our successor has exited. Unless it had one of its own, the node needs us again.
		other := p.findPredecessor()
		if other != nil {
			other.Close()
			<-ctx.Done()
			return nil
		}
		p.log.Warn("the proxy that took over has exited, so this one serves again")
		p.listenEverywhere()
		predecessor = nil
	}
}

func (p *Proxy) addOwnNamespace(namespace, name, account string) error {
	ns, err := netns.Host()
	if err != nil {
		return fmt.Errorf("opening the proxy's own network namespace: %w", err)
	}
	return p.add(ztunnelapi.Workload{UID: ownUID, Namespace: namespace, Name: name, ServiceAccount: account}, ns)
}

func (p *Proxy) findPredecessor() *handover.Predecessor {
	if p.config.HandoverSocket == "" {
		return nil
	}
	predecessor, err := handover.Connect(p.config.HandoverSocket)
	if err != nil && !errors.Is(err, handover.ErrNoPredecessor) {
		p.log.Warn("no handover: the previous proxy keeps its connections until it exits", "error", err)
	}
	return predecessor
}

// serveNode serves the agent's pods. It returns when ctx ends, or when a
// successor has taken them over and then exited.
func (p *Proxy) serveNode(ctx context.Context, predecessor *handover.Predecessor) error {
	if predecessor != nil {
		p.expect(predecessor.Pods)
	}
	agent := ztunnelapi.NewClient(ztunnelapi.ClientConfig{Path: p.config.AgentSocket, Handler: agentHandler{p}, Logger: p.logs.Logger("inpod")})
	p.agent.Store(agent)
	asking, cancel := context.WithCancel(ctx)
	var client sync.WaitGroup
	client.Go(func() {
		if err := agent.Run(asking); err != nil {
			p.log.Error("no longer asking the node agent for pods", "error", err)
		}
	})
	leaveAgent := func() { cancel(); client.Wait(); p.agent.Store(nil) }
	defer leaveAgent()

	for tries := 1; predecessor != nil; tries++ {
		finished := p.takeOver(ctx, predecessor, agent)
		if finished || tries == handoverTries || ctx.Err() != nil {
			defer predecessor.Close()
			break
		}
		predecessor.Close()
		predecessor = p.findPredecessor()
	}
	p.traffic.Withhold(false)
	p.waitingFor.Store(nil)
	if p.config.HandoverSocket == "" {
		<-ctx.Done()
		return nil
	}
	server := handover.Server{Path: p.config.HandoverSocket, Giver: giver{p}, Logger: p.logs.Logger("handover"), Retired: func() {
		leaveAgent()
		for _, pod := range p.agentPods() {
			pod.drain()
		}
		p.log.Info("another proxy has taken over", "connections_left", p.connections())
	}}
	if err := server.Run(ctx); err != nil {
		p.log.Error("the next proxy will not be able to take over connections", "error", err)
		<-ctx.Done()
	}
	return nil
}

// poll reports whether done came true before ctx ended.
func poll(ctx context.Context, interval time.Duration, done func() bool) bool {
	for !done() {
		if !pace.Sleep(ctx, interval) {
			return false
		}
	}
	return true
}
