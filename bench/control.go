package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/ambientd/ambientd/bench/internal/controlbench"
)

// controlAllowance bounds one run. Filling a cluster and giving 1,000 proxies
// the whole mesh takes longer than other trials may.
const controlAllowance = 20 * time.Minute

var (
	lastAckP50   = measure{Name: "last ack p50", Unit: "ms"}
	lastAckP99   = measure{Name: "last ack p99", Unit: "ms"}
	cpuPerChange = measure{Name: "control CPU", Unit: "ms/change"}
)

// controlSection measures the control plane that goes with each proxy: ours for
// ambientd, and istiod for ztunnel. Its trials are named WORKLOADS/PROXIES.
func controlSection(o *options) section {
	istiod := os.Getenv("ISTIOD_BIN")
	var cluster *controlbench.Cluster
	var clusterSize int
	closeCluster := func(context.Context, *testbed) (err error) {
		if cluster != nil {
			err, cluster = cluster.Close(), nil
		}
		return err
	}
	s := section{
		name: "control", about: "control plane memory, and time from a pod change to the last acknowledgement",
		needs:  []string{"etcd", "kube-apiserver"},
		suits:  func(s subject) bool { return s.name == "ambientd" || s.name == referenceSubject && istiod != "" },
		finish: closeCluster,
	}
	tenth := max(o.workloads/10, 1)
	for _, size := range slices.Compact([][2]int{{tenth, o.proxies}, {tenth, 1}, {o.workloads, 1}}) {
		workloads, proxies := size[0], size[1]
		s.trials = append(s.trials, trial{fmt.Sprintf("%d/%d", workloads, proxies), func(_ context.Context, t *testbed) (_ readings, err error) {
			ctx, cancel := context.WithTimeout(t.life, controlAllowance)
			defer cancel()
			if cluster == nil || clusterSize != workloads {
				if err := closeCluster(ctx, t); err != nil {
					return nil, err
				}
				if cluster, err = controlbench.NewCluster(t.life, workloads); err != nil {
					return nil, err
				}
				clusterSize = workloads
			}
			start, program := cluster.StartIstiod, istiod
			if t.name != referenceSubject {
				start, program = cluster.StartControl, filepath.Join(o.binaries, "ambientd")
			}
			if program, err = filepath.Abs(program); err != nil {
				return nil, err
			}
			began := time.Now()
			plane, err := start(ctx, program)
			if err != nil {
				return nil, err
			}
			defer plane.Stop()
			ready := time.Since(began)
			values, err := runChanges(ctx, o, plane, proxies)
			if err == nil {
				values[timeToReady] = ready.Seconds()
			}
			return values, err
		}})
	}
	return s
}

func runChanges(ctx context.Context, o *options, plane *controlbench.Plane, proxies int) (readings, error) {
	if err := plane.Connect(proxies); err != nil {
		return nil, err
	}
	// The first change also waits out what is left of the start.
	if _, err := plane.Change(); err != nil {
		return nil, err
	}
	if err := sleep(ctx, 2*o.duration); err != nil {
		return nil, err
	}
	process := processes{plane.PID()}
	before, beforeErr := process.cpu()
	times := make([]time.Duration, o.changes)
	for i := range times {
		var err error
		if times[i], err = plane.Change(); err != nil {
			return nil, err
		}
	}
	after, afterErr := process.cpu()
	resident, residentErr := process.memory("VmRSS")
	peak, peakErr := process.memory("VmHWM")
	slices.Sort(times)
	percentile := func(p int) float64 { return times[(len(times)*p+99)/100-1].Seconds() * 1e3 }
	values := readings{lastAckP50: percentile(50), lastAckP99: percentile(99), residentMemory: resident / 1e6, peakMemory: peak / 1e6}
	return values.addCPU(cpuPerChange, after-before, time.Millisecond, float64(o.changes)), errors.Join(beforeErr, afterErr, residentErr, peakErr)
}
