// Command bench measures ambientd beside its peers, through real pods in the
// sandbox. README.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/bench/internal/agentbench"
)

type options struct {
	sections, subjects []string
	rounds, threads    int
	duration           time.Duration
	connections        int
	pods, workloads    int
	proxies, changes   int
	agentPods          int
	logLevel           string
	binaries, out      string
	otherProxy         string
	proxyEnv           []string
	profile, list      bool
}

func main() {
	agentbench.ServeAsNode()
	var err error
	if role := os.Getenv(roleVariable); role != "" {
		err = playRole(role, os.Args[1:])
	} else {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		err = run(ctx, os.Args[1:])
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parseOptions(args []string) (*options, error) {
	o := new(options)
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	list := func(into *[]string) func(string) error {
		return func(text string) error { *into = append(*into, strings.Split(text, ",")...); return nil }
	}
	flags.Func("sections", "the sections or trials to run, such as `bulk,roundtrip/across` (default: all)", list(&o.sections))
	flags.Func("subjects", "the subjects to measure, such as `ambientd,ztunnel` (default: all that can run)", list(&o.subjects))
	flags.BoolVar(&o.list, "list", false, "list the sections, trials and subjects")
	flags.IntVar(&o.rounds, "rounds", 3, "how often each trial is repeated")
	flags.DurationVar(&o.duration, "duration", time.Second, "how long each load lasts; iperf3 and wrk round it up to seconds")
	flags.IntVar(&o.threads, "threads", 2, "worker threads of every proxy")
	flags.StringVar(&o.logLevel, "log-level", "info", "log level of the mesh proxies")
	flags.IntVar(&o.connections, "connections", 9000, "open connections in the idle and upgrade sections")
	flags.IntVar(&o.pods, "pods", 100, "pods on the node in the rest section")
	flags.IntVar(&o.agentPods, "agent-pods", 250, "running pods, and calls of CNI ADD, in the agent section")
	flags.IntVar(&o.workloads, "workloads", 100_000, "workloads in the scale and control sections")
	flags.IntVar(&o.proxies, "proxies", 1000, "simulated proxies in the control section")
	flags.IntVar(&o.changes, "changes", 100, "pod changes in each trial of the control section")
	flags.StringVar(&o.binaries, "bin", "bin", "the `directory` of ambientd's programs")
	flags.StringVar(&o.out, "out", "bench/out", "the `directory` for results.json and the charts")
	flags.StringVar(&o.otherProxy, "other-proxy", "", "another build of ambient-proxy, measured as the subject \"other\"")
	flags.Func("proxy-env", "`KEY=VALUE` for the mesh proxies; may be repeated", func(text string) error {
		o.proxyEnv = append(o.proxyEnv, text)
		return nil
	})
	flags.BoolVar(&o.profile, "profile", false, "save CPU profiles of ambientd's proxies under load, which slows them")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	if min(o.rounds, o.threads, o.pods, o.agentPods, o.workloads) < 1 || o.connections < 10 || o.duration <= 0 {
		return nil, errors.New("counts and the duration must be positive, and -connections at least 10")
	}
	return o, nil
}

// seconds is the duration for the programs that take only whole seconds.
func (o *options) seconds() int { return int((o.duration + time.Second - 1) / time.Second) }

func note(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
