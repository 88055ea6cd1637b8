package netns

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Open holds the namespace at path, such as /var/run/netns/NAME or /proc/PID/ns/net.
func Open(path string) (*NS, error) {
	// Opening a device or a FIFO can block or have effects, so look at the file system first.
	var fs unix.Statfs_t
	if err := unix.Statfs(path, &fs); err != nil {
		return nil, fmt.Errorf("open network namespace %s: %w", path, err)
	}
	if fs.Type != unix.NSFS_MAGIC {
		return nil, fmt.Errorf("open network namespace %s: %w", path, ErrNotNamespace)
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, fmt.Errorf("open network namespace %s: %w", path, err)
	}
	ns, err := adoptForeign(fd)
	if err != nil {
		return nil, fmt.Errorf("open network namespace %s: %w", path, err)
	}
	return ns, nil
}

// FromFD holds the namespace of an inherited or received descriptor. It takes over fd, and closes it on an error.
func FromFD(fd int) (*NS, error) {
	unix.CloseOnExec(fd)
	ns, err := adoptForeign(fd)
	if err != nil {
		return nil, fmt.Errorf("hold network namespace from descriptor %d: %w", fd, err)
	}
	return ns, nil
}

// Host holds the namespace that this process runs in. Entering it needs no privilege.
func Host() (*NS, error) {
	h, err := home()
	if err != nil {
		return nil, err
	}
	return h.Dup()
}

// New creates an empty namespace, whose lo is down.
func New() (*NS, error) {
	h, err := home()
	if err != nil {
		return nil, err
	}
	var ns *NS
	err = onOwnThread(h, func() error {
		if err := mayReturn(); err != nil {
			return err
		}
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		ns, err = ofThread()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("create network namespace: %w", err)
	}
	return ns, nil
}

// Dup returns a second hold on the namespace, which is closed separately.
func (ns *NS) Dup() (*NS, error) {
	var dup int
	err := ns.control(func(fd int) (err error) {
		dup, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("duplicate %s: %w", ns, err)
	}
	return &NS{file: os.NewFile(uintptr(dup), ns.String()), id: ns.id}, nil
}

// Mount creates the file path and binds the namespace to it, as a container runtime does. The namespace then lives
// until path is unmounted.
func (ns *NS) Mount(path string) error {
	f, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return fmt.Errorf("mount %s: %w", ns, err)
	}
	_ = f.Close()
	err = ns.control(func(fd int) error {
		return unix.Mount(fmt.Sprintf("/proc/self/fd/%d", fd), path, "", unix.MS_BIND, "")
	})
	if err != nil {
		_ = os.Remove(path)
		return fmt.Errorf("mount %s at %s: %w", ns, path, err)
	}
	return nil
}

// control keeps the descriptor's number from being closed and reused while f runs.
func (ns *NS) control(f func(fd int) error) error {
	raw, err := ns.file.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	if err := raw.Control(func(fd uintptr) { inner = f(int(fd)) }); err != nil {
		return os.ErrClosed
	}
	return inner
}

func ofThread() (*NS, error) {
	fd, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /proc/thread-self/ns/net: %w", err)
	}
	return adopt(fd)
}

func adoptForeign(fd int) (*NS, error) {
	ns, err := adopt(fd)
	if err != nil {
		return nil, err
	}
	h, err := home()
	if err == nil && h.id == ns.id {
		err = ErrHost
	}
	if err != nil {
		_ = ns.Close()
		return nil, err
	}
	return ns, nil
}

func adopt(fd int) (*NS, error) {
	id, err := identify(fd)
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &NS{file: os.NewFile(uintptr(fd), id.String()), id: id}, nil
}

func identify(fd int) (ID, error) {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil {
		return ID{}, err
	}
	if fs.Type != unix.NSFS_MAGIC {
		return ID{}, ErrNotNamespace
	}
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return ID{}, ErrNotNamespace
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return ID{}, err
	}
	return ID{Dev: st.Dev, Ino: st.Ino}, nil
}
