package redirect

// A client may use one port for two destinations. NAT sends both connections to the same listener, and so has to give
// the second another source port. It does that after early demultiplexing has looked for a socket, and found the
// first's. Linux 6.7 looks again, but not for a transparent socket. So the nftables backend turns that shortcut off.

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// earlyDemux covers IPv6 too. On older kernels the setting for TCP alone is not the namespace's own.
const earlyDemux = "ipv4/ip_early_demux"

// demuxNumber stands for it among the records of wasOn. No setting of an interface has that number.
const demuxNumber = 255

func (v *visit) demuxesEarly() bool { return v.features.sysctls && sysctl(earlyDemux) != "0" }

func (v *visit) stopEarlyDemux() error {
	if !v.demuxesEarly() {
		return nil
	}
	if err := v.rt.RouteReplace(wasOn(demuxNumber)); err != nil {
		return fmt.Errorf("record that %s is on: %w", earlyDemux, err)
	}
	return setSysctl(earlyDemux, "0")
}

func (v *visit) verifyEarlyDemux() error {
	if v.demuxesEarly() {
		return fmt.Errorf("%w: %s is on", ErrOutgrown, earlyDemux)
	}
	return nil
}

func isDemuxRecord(route netlink.Route) bool {
	return route.Type == unix.RTN_THROW && route.Dst != nil && route.Dst.IP.Equal(wasOn(demuxNumber).Dst.IP)
}

// restoreEarlyDemux leaves the record to go with the other routes.
func (v *visit) restoreEarlyDemux() error {
	r, err := readRouting(v.rt, unix.AF_INET)
	switch {
	case absent(err):
		return nil
	case err == nil && v.features.sysctls && slices.ContainsFunc(r.routes, isDemuxRecord):
		return setSysctl(earlyDemux, "1")
	}
	return err
}

// setSysctl writes a key under net/, for which netlink has no call. A container's /proc/sys is a read-only mount on
// top of /proc, so there it writes through a copy of the mount underneath, which no other process can see.
func setSysctl(key, value string) error {
	err := os.WriteFile("/proc/sys/net/"+key, []byte(value), 0)
	if !errors.Is(err, unix.EROFS) {
		return err
	}
	proc, err := unix.OpenTree(unix.AT_FDCWD, "/proc", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("/proc/sys is read-only, and /proc cannot be copied: %w", err)
	}
	defer unix.Close(proc)
	return os.WriteFile(fmt.Sprintf("/proc/self/fd/%d/sys/net/%s", proc, key), []byte(value), 0)
}
