package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/ambientd/ambientd/bench/internal/agentbench"
)

// agentIdle is long enough for two of our agent's sweeps in each half.
const agentIdle = 20 * time.Second

var (
	addP50       = measure{Name: "CNI ADD p50", Unit: "ms"}
	addP99       = measure{Name: "CNI ADD p99", Unit: "ms"}
	timeToEnroll = measure{Name: "enrol running pods", Unit: "s"}
	idleCPU      = measure{Name: "idle CPU", Unit: "millicores"}
	pluginSize   = measure{Name: "plugin size", Unit: "MB"}
)

func agentSection(o *options) section {
	return section{
		name: "agent", about: "CNI ADD, enrolment and the agent's memory, against kube-apiserver",
		missing: agentbench.Check(), trials: []trial{{name: strconv.Itoa(o.agentPods)}},
		suits: func(s subject) bool { return s.agent != nil }, alone: runAgents,
	}
}

func runAgents(ctx context.Context, o *options, subjects []subject, report *report) error {
	cluster, err := agentbench.Start(ctx)
	if err != nil {
		return err
	}
	trial := strconv.Itoa(o.agentPods)
	load := agentbench.Load{Pods: o.agentPods, Adds: o.agentPods, Idle: agentIdle}
	for round := 0; round < o.rounds && ctx.Err() == nil; round++ {
		note("agent/%s: round %d of %d", trial, round+1, o.rounds)
		for i := range subjects {
			s := subjects[(i+round)%len(subjects)]
			r, err := cluster.Measure(ctx, *s.agent, load)
			if err != nil {
				report.fail(ctx, fmt.Sprintf("agent/%s on %s", trial, s.name), err)
				continue
			}
			if !slices.Contains(report.Subjects, s.name) {
				report.Subjects = append(report.Subjects, s.name)
			}
			report.add("agent", trial, s.name, readings{
				addP50:         r.AddP50.Seconds() * 1e3,
				addP99:         r.AddP99.Seconds() * 1e3,
				timeToEnroll:   r.Enroll.Seconds(),
				residentMemory: float64(r.ResidentBytes) / 1e6,
				idleCPU:        r.IdleCores * 1e3,
				pluginSize:     float64(r.PluginBytes) / 1e6,
			})
		}
	}
	return cluster.Close()
}
