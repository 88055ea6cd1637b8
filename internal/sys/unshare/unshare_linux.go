package unshare

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Start starts cmd in new namespaces of the kinds that flags name, such as CLONE_NEWNET. If this process is not
// [Privileged], cmd also gets a user namespace, in which it is root.
func Start(cmd *exec.Cmd, flags uintptr) error {
	attr := cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	cmd.SysProcAttr = attr
	attr.Cloneflags = flags
	if !Privileged() {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return ExplainForbidden(cmd.Start())
}

// Privileged reports whether this process can do without a user namespace. Root
// in an ordinary container cannot.
func Privileged() bool {
	const needed = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && os.Geteuid() == 0 && sets[0].Effective&needed == needed
}

// ExplainForbidden adds the way out to an error that means the machine does not
// allow user namespaces.
func ExplainForbidden(err error) error {
	if !errors.Is(err, os.ErrPermission) && !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EUSERS) {
		return err
	}
	remedy := "run as root (sudo), or in a container with --privileged"
	for _, setting := range []struct{ name, forbids, allows string }{
		{"kernel.apparmor_restrict_unprivileged_userns", "1", "0"},
		{"kernel.unprivileged_userns_clone", "0", "1"},
		{"user.max_user_namespaces", "0", "15000"},
	} {
		value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(setting.name, ".", "/"))
		if strings.TrimSpace(string(value)) == setting.forbids {
			remedy = fmt.Sprintf("run as root (sudo), or allow them with \"sudo sysctl -w %s=%s\"", setting.name, setting.allows)
			break
		}
	}
	return fmt.Errorf("%w\nThis machine does not let you use user namespaces: %s", err, remedy)
}
