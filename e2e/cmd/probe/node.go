package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

type sniffReport struct {
	Plaintext map[string]int // packets that hold the marker, by "source>destination"
	Tunnel    int            // packets to port 15008
	Missed    int            // packets that the kernel dropped before they were read
}

// sniff watches every interface of its network namespace. It keeps only counts.
func sniff(ctx context.Context) error {
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM, int(all))
	if err != nil {
		return fmt.Errorf("opening a packet socket: %w", err)
	}
	defer unix.Close(fd)
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256<<20),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Usec: 20_000}),
	); err != nil {
		return err
	}
	fmt.Println("ready")
	report := sniffReport{Plaintext: map[string]int{}}
	buf := make([]byte, 512)
	for {
		// Once told to stop, read what is queued and no more.
		flags := 0
		if ctx.Err() != nil {
			flags = unix.MSG_DONTWAIT
		}
		n, _, err := unix.Recvfrom(fd, buf, flags)
		if err == nil {
			report.count(buf[:n])
		} else if errors.Is(err, unix.EAGAIN) && flags != 0 {
			break
		} else if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	stats, err := unix.GetsockoptTpacketStats(fd, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	if err != nil {
		return err
	}
	report.Missed = int(stats.Drops)
	return json.NewEncoder(os.Stdout).Encode(report)
}

func (r *sniffReport) count(packet []byte) {
	var source, destination netip.Addr
	var tcp []byte
	switch {
	case len(packet) >= 40 && packet[0] == 0x45 && packet[9] == unix.IPPROTO_TCP:
		source, destination, tcp = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:])), packet[20:]
	case len(packet) >= 60 && packet[0]>>4 == 6 && packet[6] == unix.IPPROTO_TCP:
		source, destination, tcp = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:])), packet[40:]
	default:
		return
	}
	if bytes.Contains(tcp, []byte(marker)) {
		r.Plaintext[source.String()+">"+destination.String()]++
	} else if binary.BigEndian.Uint16(tcp[2:]) == 15008 {
		r.Tunnel++
	}
}

// killContainer kills the processes in the cgroup that is named for a container's full id.
func killContainer(id string) error {
	if len(id) != 64 {
		return fmt.Errorf("%q is not a full container id", id)
	}
	files, err := filepath.Glob("/proc/[0-9]*/cgroup")
	if err != nil {
		return err
	}
	killed := 0
	for _, file := range files {
		cgroups, _ := os.ReadFile(file) // the process may have gone
		pid, err := strconv.Atoi(filepath.Base(filepath.Dir(file)))
		if err == nil && bytes.Contains(cgroups, []byte(id)) && unix.Kill(pid, unix.SIGKILL) == nil {
			killed++
		}
	}
	if killed == 0 {
		return fmt.Errorf("container %s has no process", id)
	}
	return nil
}

func printFiles(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	files := map[string]string{}
	for _, entry := range entries {
		var content []byte
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() < 64<<10 {
			content, _ = os.ReadFile(filepath.Join(dir, entry.Name())) // it may have gone
		}
		files[entry.Name()] = string(content)
	}
	return json.NewEncoder(os.Stdout).Encode(files)
}
