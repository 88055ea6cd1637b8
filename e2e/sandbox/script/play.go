package script

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

// Pod is where one end runs.
type Pod struct {
	Name string
	IP   netip.Addr
}

// Stage is where a script is played.
type Stage struct {
	Sandbox        *sandbox.Sandbox
	Client, Server Pod
	// Dialled is the server's address or a Service's. No other script may use its port in either pod.
	Dialled netip.AddrPort
}

type player struct {
	Stage
	script   Script
	deadline time.Time
	listener *net.TCPListener
	ends     [2]*end
	notes    []string
}

// Play returns what the two ends observed, a line for each observation. An error means that the script could not be set up.
func (s Script) Play(ctx context.Context, stage Stage) ([]string, error) {
	p := player{Stage: stage, script: s, deadline: time.Now().Add(harness.Patience / 4)}
	ctx, cancel := context.WithDeadline(ctx, p.deadline)
	defer cancel()
	if err := p.listen(ctx); err != nil {
		return nil, fmt.Errorf("listening in %s: %w", stage.Server.Name, err)
	}
	if p.listener != nil {
		defer p.listener.Close()
	}
	err := p.connect(ctx)
	if p.ends[client] != nil {
		p.takeSteps(ctx)
	}
	for _, e := range p.ends {
		if e != nil {
			p.notes = append(p.notes, e.finish()...)
		}
	}
	return p.notes, err
}

func (p *player) takeSteps(ctx context.Context) {
	for _, step := range p.script.steps {
		if p.ends[step.side] == nil && !p.accept() {
			return
		}
		if step.verb == insist {
			// The peer's close must come first, or it would find unread data.
			p.ends[step.side.peer()].wait()
		}
		if observed := p.ends[step.side].do(ctx, step); observed != "" {
			p.note("%s: %s", step, observed)
		}
	}
}

func (p *player) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *player) newEnd(s side, conn *net.TCPConn) *end {
	_ = conn.SetDeadline(p.deadline)
	streamOf := func(s side) uint64 { return 2*p.script.seed + uint64(s) }
	return &end{conn: conn, output: harness.Stream(streamOf(s)), input: harness.Stream(streamOf(s.peer()))}
}
