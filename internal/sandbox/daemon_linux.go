package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	readyTimeout = 2 * time.Minute
	// gracePeriod is the time between SIGTERM and SIGKILL, as in Kubernetes.
	gracePeriod     = 30 * time.Second
	firstCrashDelay = 100 * time.Millisecond
	maxCrashDelay   = 10 * time.Second
)

// daemon keeps one part of the mesh running in one place, as a kubelet would.
type daemon struct {
	s        *supervisor
	name     string // such as "the proxy of node-1"
	log, dir string
	readyURL string
	ownPath  string
	// surge starts a replacement beside the old instance, which must then be in
	// a namespace of its own.
	surge bool
	// prepare returns where a new instance runs, and with what.
	prepare func() (h *host, args, env []string, err error)

	changing sync.Mutex // held while an instance is being replaced
	program  Program
	current  atomic.Pointer[instance]
	crashes  atomic.Int64
}

// instance is one run of a daemon.
type instance struct {
	*process
	host *host
	own  bool // whether the program is ambientd's
	// wanted is true from when it is adopted until it is asked to end.
	wanted atomic.Bool
}

// live returns the newest instance, or nil while the daemon is down.
func (d *daemon) live() *instance {
	if i := d.current.Load(); i != nil && i.running() {
		return i
	}
	return nil
}

func (d *daemon) describe() Process {
	p := Process{Log: d.log, Crashes: int(d.crashes.Load())}
	if i := d.live(); i != nil {
		p.PID = i.outerPID
	}
	return p
}

// restart replaces the running instance, if any, with a ready one.
func (d *daemon) restart(ctx context.Context, options RestartOptions) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	program := d.program
	if options.Program != nil {
		program = *options.Program
		program.Path = cmp.Or(program.Path, d.ownPath)
	}
	old := d.current.Load()
	if options.Kill || options.StayDown || !d.surge {
		old.end(options.Kill)
	}
	if options.StayDown {
		return nil
	}
	next, err := d.start(program)
	if err != nil {
		return err
	}
	err = d.awaitReady(ctx, next)
	// With no old instance to fall back on, a slow one is better than none.
	if err != nil && (d.live() != nil || !next.running()) {
		next.end(true)
		return err
	}
	d.adopt(next, program, pace.Backoff{First: firstCrashDelay, Max: maxCrashDelay})
	old.end(false)
	return err
}

func (d *daemon) start(program Program) (*instance, error) {
	log, err := openLog(d.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	h, args, env, err := d.prepare()
	if err != nil {
		return nil, fmt.Errorf("preparing %s: %w", d.name, err)
	}
	p, err := d.s.reaper.start(launch{
		ns: h.ns, path: program.Path, dir: d.dir,
		args: slices.Concat([]string{program.Path}, args, program.Args),
		env:  slices.Concat([]string{"PATH=" + os.Getenv("PATH")}, env, program.Env),
		// The supervisor's own standard input is /dev/null.
		stdio: [3]uintptr{os.Stdin.Fd(), log.Fd(), log.Fd()},
	})
	if d.surge {
		d.s.tasks.Go(func() {
			if p != nil {
				<-p.exited
			}
			if d.s.ctx.Err() == nil {
				h.detach()
			}
		})
	}
	if err != nil {
		return nil, err
	}
	d.s.log.Info("started", "part", d.name, "pid", p.outerPID)
	return &instance{process: p, host: h, own: program.Path == d.ownPath}, nil
}

// adopt makes i the current instance, and replaces it after a pause if it crashes.
func (d *daemon) adopt(i *instance, program Program, restarts pace.Backoff) {
	d.program = program
	i.wanted.Store(true)
	d.current.Store(i)
	started := time.Now()
	d.s.tasks.Go(func() {
		<-i.exited
		if time.Since(started) > maxCrashDelay {
			restarts.Reset()
		}
		for counted := false; restarts.Sleep(d.s.ctx); counted = true {
			if d.revive(i, counted, restarts) {
				return
			}
		}
	})
}

// revive reports whether the ended instance needs no further attention.
func (d *daemon) revive(ended *instance, counted bool, restarts pace.Backoff) bool {
	d.changing.Lock()
	defer d.changing.Unlock()
	if !ended.wanted.Load() {
		return true
	}
	if !counted {
		d.crashes.Add(1)
		d.s.log.Error("ended unasked", "part", d.name, "status", ended.status)
	}
	next, err := d.start(d.program)
	if err != nil {
		d.s.log.Error("cannot start again", "part", d.name, "error", err)
		return false
	}
	d.adopt(next, d.program, restarts)
	return true
}

func (d *daemon) awaitReady(ctx context.Context, i *instance) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	for {
		_, err := i.host.get(ctx, d.readyURL)
		if !i.running() {
			return fmt.Errorf("%s exited with status %d%s", d.name, i.status, logTail(d.log))
		}
		if err == nil {
			return nil
		}
		if !pace.Sleep(ctx, pollInterval) {
			return fmt.Errorf("%s did not become ready: %w%s", d.name, err, logTail(d.log))
		}
	}
}

// end returns when the instance, which may be nil, has ended.
func (i *instance) end(kill bool) {
	if i == nil {
		return
	}
	i.wanted.Store(false)
	if kill {
		i.signal(syscall.SIGKILL)
	} else {
		i.signal(syscall.SIGTERM)
	}
	grace, cancel := context.WithTimeout(context.Background(), gracePeriod)
	defer cancel()
	i.wait(grace)
}

// get fetches url from inside the namespace. The URL's host must be an address:
// package net would resolve and dial a name on other threads.
func (h *host) get(ctx context.Context, url string) ([]byte, error) {
	body, err := get(ctx, func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = h.ns.Do(func() error {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}, url)
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("nothing answers at %s", url)
	}
	return body, err
}
