package manifests

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// excludeWriters makes sure that f is not half written, which parsing cannot
// tell: the first half of a policy is often a valid and wider policy. The kernel
// refuses a read lease while anyone has the file open for writing. It also
// refuses one on another user's file and on some file systems, and then the
// caller reads without this guard.
func excludeWriters(f *os.File) (release func(), err error) {
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK); errors.Is(err, unix.EAGAIN) {
		var fs unix.Statfs_t
		// NFS gives the same answer whenever it holds no delegation.
		if unix.Fstatfs(int(f.Fd()), &fs) == nil && fs.Type != unix.NFS_SUPER_MAGIC {
			return nil, errBeingWritten
		}
	}
	return func() { _, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) }, nil
}
