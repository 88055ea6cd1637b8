package unshare

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestForbiddenNamespacesNameTheWayOut(t *testing.T) {
	for errno, want := range map[syscall.Errno]bool{syscall.EPERM: true, syscall.EACCES: true, syscall.ENOSPC: true, syscall.ENOENT: false} {
		if err := ExplainForbidden(errno); !errors.Is(err, errno) || strings.Contains(err.Error(), "sudo") != want {
			t.Errorf("%v became %q", errno, err)
		}
	}
}

func TestTheChildIsRootInANewNamespace(t *testing.T) {
	var out strings.Builder
	cmd := exec.Command("sh", "-c", "id -u; readlink /proc/self/ns/net")
	cmd.Stdout = &out
	expect.NoError(t, Start(cmd, syscall.CLONE_NEWNET))
	expect.NoError(t, cmd.Wait())
	uid, theirs, _ := strings.Cut(strings.TrimSpace(out.String()), "\n")
	expect.Equal(t, "the child's user", uid, "0")
	if ours := expect.Must(os.Readlink("/proc/self/ns/net")); theirs == ours {
		t.Errorf("the child shares %s", ours)
	}
}
