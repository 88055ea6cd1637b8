// Package loop runs callbacks for descriptors, timers and posted functions on
// one goroutine, so that what a loop owns needs no lock.
//
// Post, Call, Load, Busy and Run may be called from anywhere. Every other method
// belongs to the loop's own goroutine, and nothing that runs there may block.
package loop

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxEvents = 128
	// holdTime is how long a loop that holds its processor waits for the next
	// event before it gives the processor back.
	holdTime = 5 * time.Millisecond
	// QuickAnswer is the longest that a loop polls instead of sleeping.
	QuickAnswer = 80 * time.Microsecond
)

// Handler is told of a descriptor's epoll events, edge-triggered.
type Handler interface{ Ready(events uint32) }

// Task is work that gave way to others and wants another turn.
type Task interface{ Turn() }

// Loop is one epoll instance and the goroutine that serves it.
type Loop struct {
	// HoldProcessor makes short waits invisible to the Go scheduler, which
	// saves waking a second thread for each event. The loop then occupies one
	// of GOMAXPROCS while it has traffic. It also keeps one thread, which the
	// kernel's scheduler can then tell from the others. Set it before Run.
	HoldProcessor bool
	// BeforeWait runs after each round of callbacks. Set it before Run.
	BeforeWait func()
	// AfterPeriod runs between two rounds whenever Load has been measured anew.
	// Set it before Run.
	AfterPeriod func()

	epoll    int
	handlers []Handler // by descriptor
	events   [maxEvents]unix.EpollEvent
	batch    []unix.EpollEvent // the events of this round that are still to come
	tasks    []Task
	spare    []Task
	timers   timers
	epoch    time.Time
	now      time.Duration

	meter meter
	// answerDue is set by ExpectAnswer, for the next wait.
	answerDue bool

	mu      sync.Mutex
	wake    int // an eventfd
	posted  []func()
	stopped bool
}

// New returns a loop that owns two descriptors until Run returns.
func New() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("creating an epoll instance: %w", err)
	}
	l := &Loop{epoll: epoll, epoch: time.Now()}
	l.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err == nil {
		err = l.watch(l.wake, unix.EPOLLIN, mailbox{l})
		if err == nil {
			return l, nil
		}
		unix.Close(l.wake)
	}
	unix.Close(epoll)
	return nil, fmt.Errorf("creating the loop's eventfd: %w", err)
}

// Run serves the loop until ctx ends. Functions posted before then still run.
func (l *Loop) Run(ctx context.Context) error {
	defer l.stop()
	if l.HoldProcessor {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
	}
	running := true
	defer context.AfterFunc(ctx, func() { l.Post(func() { running = false }) })()
	for active := false; running; {
		n, err := l.wait(active)
		if err != nil {
			return fmt.Errorf("waiting for events: %w", err)
		}
		l.now = time.Since(l.epoch)
		active = n > 0 || len(l.tasks) > 0
		l.round(l.events[:n])
		l.measure()
	}
	return nil
}

func (l *Loop) wait(active bool) (int, error) {
	timeout := time.Duration(-1)
	if len(l.tasks) > 0 {
		timeout = 0
	} else if len(l.timers) > 0 {
		timeout = max(l.timers[0].when-l.now, 0)
	}
	polls := l.answerDue && timeout != 0 && l.HoldProcessor
	l.answerDue = false
	if polls {
		if n := l.pollBriefly(); n > 0 {
			return n, nil
		}
	}
	call := unix.Syscall6
	if l.HoldProcessor && active {
		call = unix.RawSyscall6
		if timeout < 0 || timeout > holdTime {
			timeout = holdTime
		}
	}
	milliseconds := -1
	if timeout >= 0 {
		milliseconds = int((min(timeout, time.Hour) + time.Millisecond - 1) / time.Millisecond)
	}
	return l.poll(call, milliseconds)
}

func (l *Loop) poll(call func(trap, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2 uintptr, errno unix.Errno), milliseconds int) (int, error) {
	// l is on the heap, so the events do not move during the call.
	n, _, errno := call(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll), uintptr(unsafe.Pointer(&l.events)), maxEvents, uintptr(milliseconds), 0, 0)
	switch errno {
	case 0:
		return int(n), nil
	case unix.EINTR:
		return 0, nil
	}
	return 0, errno
}

// ExpectAnswer says that an event is likely within QuickAnswer. To wake the loop would take a good part of that.
func (l *Loop) ExpectAnswer() { l.answerDue = true }

// pollBriefly gives way to any thread that wants the processor. That may be the one that answers.
func (l *Loop) pollBriefly() int {
	for start := time.Now(); time.Since(start) < QuickAnswer; {
		if n, _ := l.poll(unix.RawSyscall6, 0); n > 0 { // The wait that follows reports an error.
			return n
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
	return 0
}

func (l *Loop) round(events []unix.EpollEvent) {
	tasks := l.tasks
	l.tasks = l.spare[:0]
	for l.batch = events; len(l.batch) > 0; {
		event := l.batch[0]
		l.batch = l.batch[1:]
		if event.Fd >= 0 {
			l.handlers[event.Fd].Ready(event.Events)
		}
	}
	for _, task := range tasks {
		task.Turn()
	}
	clear(tasks)
	l.spare = tasks
	l.fireTimers()
	if l.BeforeWait != nil {
		l.BeforeWait()
	}
}

// Now returns the loop's age at the start of this round.
func (l *Loop) Now() time.Duration { return l.now }

// Watch reports fd's changes to h, starting with its present state.
func (l *Loop) Watch(fd int, h Handler) error {
	return l.watch(fd, unix.EPOLLIN|unix.EPOLLOUT|unix.EPOLLPRI|unix.EPOLLRDHUP, h)
}

func (l *Loop) watch(fd int, events uint32, h Handler) error {
	event := unix.EpollEvent{Events: events | unix.EPOLLET, Fd: int32(fd)}
	if err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
		return fmt.Errorf("watching a socket: %w", err)
	}
	if fd >= len(l.handlers) {
		l.handlers = append(l.handlers, make([]Handler, fd+1-len(l.handlers))...)
	}
	l.handlers[fd] = h
	return nil
}

// Unwatch must come before fd is closed: epoll goes on reporting a socket for
// as long as any process holds it.
func (l *Loop) Unwatch(fd int) {
	if fd >= len(l.handlers) || l.handlers[fd] == nil {
		return
	}
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, fd, nil) // cannot fail for a watched descriptor
	l.handlers[fd] = nil
	// The number may be reused before this round is over.
	for i := range l.batch {
		if l.batch[i].Fd == int32(fd) {
			l.batch[i].Fd = -1
		}
	}
}

// Later gives task a turn in the next round.
func (l *Loop) Later(task Task) { l.tasks = append(l.tasks, task) }
