package sandbox

import (
	"errors"
	"strings"
	"syscall"
	"testing"
)

func TestForbiddenNamespacesNameTheWayOut(t *testing.T) {
	for errno, want := range map[syscall.Errno]bool{syscall.EPERM: true, syscall.EACCES: true, syscall.ENOSPC: true, syscall.ENOENT: false} {
		if err := explainForbidden(errno); !errors.Is(err, errno) || strings.Contains(err.Error(), "sudo") != want {
			t.Errorf("%v became %q", errno, err)
		}
	}
}
