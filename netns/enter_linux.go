package netns

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// home is the namespace of every thread that is not inside Do or Socket. It is opened before the first move.
var home = sync.OnceValues(ofThread)

// mayReturn checks once that a thread could come back. In a user namespace that does not own the host's network
// namespace, a thread can leave but not return.
var mayReturn = sync.OnceValue(func() error {
	h, err := home()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := h.enter(); err != nil {
		return fmt.Errorf("switching network namespaces needs CAP_SYS_ADMIN: %w", err)
	}
	return nil
})

// visits maps the id of each thread inside Do to its *NS, so that a nested Socket call knows where to return.
var visits sync.Map

// Do runs f on a thread that is inside the namespace, and waits for it. Sockets that f creates belong to the namespace
// for life. Goroutines that f starts run in the host's namespace; a net.Dialer starts some when it is given a name.
func (ns *NS) Do(f func() error) error {
	h, err := home()
	if err != nil {
		return err
	}
	return onOwnThread(h, func() error {
		if ns.id == h.id {
			return f()
		}
		if err := mayReturn(); err != nil {
			return fmt.Errorf("enter %s: %w", ns, err)
		}
		// A nested Socket call must be able to come back even if ns is closed meanwhile.
		held, err := ns.Dup()
		if err != nil {
			return err
		}
		defer held.Close()
		if err := held.enter(); err != nil {
			return fmt.Errorf("enter %s: %w", ns, err)
		}
		tid := unix.Gettid()
		visits.Store(tid, held)
		defer visits.Delete(tid)
		return f()
	})
}

// Socket is socket(2) inside the namespace, with SOCK_CLOEXEC added. The caller owns the descriptor. It runs on the
// calling thread, and costs two setns calls more than socket(2) itself.
func (ns *NS) Socket(domain, typ, proto int) (int, error) {
	back, err := home()
	if err != nil {
		return -1, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if visited, ok := visits.Load(unix.Gettid()); ok {
		back = visited.(*NS)
	}
	if back.id != ns.id {
		if err := mayReturn(); err != nil {
			return -1, fmt.Errorf("enter %s: %w", ns, err)
		}
		if err := ns.enter(); err != nil {
			return -1, fmt.Errorf("enter %s: %w", ns, err)
		}
		defer back.mustEnter()
	}
	fd, err := unix.Socket(domain, typ|unix.SOCK_CLOEXEC, proto)
	if err != nil {
		return -1, fmt.Errorf("create a socket in %s: %w", ns, err)
	}
	return fd, nil
}

func (ns *NS) enter() error {
	return ns.control(func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNET) })
}

// mustEnter brings the caller's own thread back. Going on without it would put later sockets in somebody's pod.
func (ns *NS) mustEnter() {
	err := ns.enter()
	for errors.Is(err, unix.ENOMEM) {
		runtime.Gosched()
		err = ns.enter()
	}
	if err != nil {
		panic(fmt.Sprintf("netns: a thread cannot return to %s: %v", ns, err))
	}
}

// onOwnThread runs f, which may move its thread, in a new goroutine. A thread that cannot be brought back stays
// locked, so the runtime ends it with the goroutine.
func onOwnThread(back *NS, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		// This is the result if f ends the goroutine, as t.Fatal does.
		err := errGoexit
		defer func() {
			if mayReturn() != nil || back.enter() == nil {
				runtime.UnlockOSThread()
			}
			done <- err
		}()
		err = f()
	}()
	return <-done
}
