package redirect

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func (l *lab) earlyDemux() (value string) {
	nstest.Do(l, l.pod, func() error { value = sysctl(earlyDemux); return nil })
	return value
}

func TestEarlyDemuxIsOffOnlyDuringCapture(t *testing.T) {
	t.Parallel()
	for _, before := range []string{"0", "1"} {
		l := newLab(t, NFTables)
		nstest.Sysctl(l, l.pod, "net/"+earlyDemux, before)
		l.apply(fullConfig())
		l.apply(fullConfig())
		expect.Equal(t, "during capture", l.earlyDemux(), "0")
		expect.NoError(t, newRedirector(t, NFTables).Remove(l.pod))
		expect.Equal(t, "afterwards", l.earlyDemux(), before)
	}
}

func TestEarlyDemuxThatIsOnIsNoDamage(t *testing.T) {
	t.Parallel()
	l := newLab(t, NFTables)
	l.apply(fullConfig())
	nstest.Sysctl(l, l.pod, "net/"+earlyDemux, "1")
	l.catchesUp(fullConfig(), true)
	expect.Equal(t, "the setting", l.earlyDemux(), "0")
}

func TestASysctlIsSetWhereProcSysIsReadOnly(t *testing.T) {
	t.Parallel()
	if !nstest.RealRoot() {
		t.Skip("needs real root: in a user namespace, mounts that came from outside cannot be looked under")
	}
	var plain error
	var value string
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine, and its namespaces with it.
		done <- func() error {
			if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET); err != nil {
				return err
			}
			if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
				return err
			}
			if err := unix.Mount("/proc/sys", "/proc/sys", "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
				return err
			}
			if err := unix.MountSetattr(unix.AT_FDCWD, "/proc/sys", 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
				return err
			}
			plain = os.WriteFile("/proc/sys/net/"+earlyDemux, []byte("0"), 0)
			err := setSysctl(earlyDemux, "0")
			value = sysctl(earlyDemux)
			return err
		}()
	}()
	expect.NoError(t, <-done)
	if !errors.Is(plain, unix.EROFS) {
		t.Errorf("a plain write: %v, want EROFS", plain)
	}
	expect.Equal(t, "the setting", value, "0")
}
