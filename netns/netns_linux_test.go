package netns_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func threadInode(t *testing.T) uint64 {
	var st unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &st); err != nil {
		t.Error(err)
	}
	return st.Ino
}

func socketInode(t *testing.T, ns *netns.NS) uint64 {
	fd, err := ns.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Error(err)
		return 0
	}
	defer unix.Close(fd)
	owner, err := unix.IoctlRetInt(fd, unix.SIOCGSKNS)
	if err != nil {
		t.Error(err)
		return 0
	}
	defer unix.Close(owner)
	var st unix.Stat_t
	if err := unix.Fstat(owner, &st); err != nil {
		t.Error(err)
	}
	return st.Ino
}

func TestSocketsBelongToTheNamespaceAndThreadsComeBack(t *testing.T) {
	host := nstest.Host(t)
	var wg sync.WaitGroup
	for range 4 {
		ns := nstest.New(t)
		wg.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for range 100 {
				if got := socketInode(t, ns); got != ns.ID().Ino {
					t.Errorf("socket is in %d, want %s", got, ns)
				}
				if got := threadInode(t); got != host.ID().Ino {
					t.Errorf("thread is left in %d", got)
				}
			}
		})
	}
	wg.Wait()
}

func TestNestedCallsReturnToTheOuterNamespace(t *testing.T) {
	outer := nstest.New(t)
	for _, inner := range []*netns.NS{nstest.New(t), nstest.Host(t), outer} {
		nstest.Do(t, outer, func() error {
			if got := socketInode(t, inner); got != inner.ID().Ino {
				t.Errorf("socket is in %d, want %s", got, inner)
			}
			err := inner.Do(func() error {
				if got := threadInode(t); got != inner.ID().Ino {
					t.Errorf("nested Do ran in %d, want %s", got, inner)
				}
				return nil
			})
			if got := threadInode(t); got != outer.ID().Ino {
				t.Errorf("thread is in %d, want %s", got, outer)
			}
			return err
		})
	}
}

func TestOpenAcceptsOnlyOtherNetworkNamespaces(t *testing.T) {
	dir := t.TempDir()
	fifo := filepath.Join(dir, "fifo")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	pod := nstest.New(t)
	for path, want := range map[string]error{
		nstest.Mount(t, pod, dir):            nil,
		nstest.Mount(t, nstest.Host(t), dir): netns.ErrHost,
		"/proc/self/ns/mnt":                  netns.ErrNotNamespace,
		fifo:                                 netns.ErrNotNamespace,
		filepath.Join(dir, "missing"):        os.ErrNotExist,
	} {
		ns, err := netns.Open(path)
		if !errors.Is(err, want) {
			t.Errorf("Open(%s) = %v, want %v", path, err, want)
		}
		if err == nil {
			if ns.ID() != pod.ID() {
				t.Errorf("Open(%s) = %s, want %s", path, ns, pod)
			}
			_ = ns.Close()
		}
	}
}

func TestClosedNamespaceCannotBeEntered(t *testing.T) {
	pod := nstest.New(t)
	fd, err := unix.Dup(pod.FD())
	if err != nil {
		t.Fatal(err)
	}
	ns, err := netns.FromFD(fd)
	if err != nil || ns.ID() != pod.ID() {
		t.Fatalf("FromFD = %v, %v", ns, err)
	}
	_ = ns.Close()
	if err := ns.Do(func() error { return nil }); !errors.Is(err, os.ErrClosed) {
		t.Errorf("Do = %v", err)
	}
	if _, err := ns.Socket(unix.AF_INET, unix.SOCK_STREAM, 0); !errors.Is(err, os.ErrClosed) {
		t.Errorf("Socket = %v", err)
	}
}

func TestVethCarriesBothFamilies(t *testing.T) {
	a, b := nstest.New(t), nstest.New(t)
	nstest.Veth(t,
		nstest.End{NS: a, Addrs: []string{"10.0.0.1/24", "fd00::1/64"}},
		nstest.End{NS: b, Addrs: []string{"10.0.0.2/24", "fd00::2/64"}, Via: []string{"10.0.0.1", "fd00::1"}})
	nstest.Listen(t, a, "10.0.0.1:80")
	nstest.Listen(t, a, "[fd00::1]:80")
	for _, addr := range []string{"10.0.0.1:80", "[fd00::1]:80"} {
		conn, err := nstest.Dial(t.Context(), b, "tcp", addr)
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.Close()
	}
}
