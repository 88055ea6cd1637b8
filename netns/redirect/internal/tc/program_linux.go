package tc

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/rlimit"
)

// Entry names one of the programs in capture.c.
type Entry string

// The programs. FromPod runs on egress, and the others on ingress.
const (
	FromPod    Entry = "from_pod"
	ToPod      Entry = "to_pod"
	OnLoopback Entry = "on_loopback"
)

// Reopening is the priority of a SYN for the listener on port, if the SYN has met a socket in TIME_WAIT.
func Reopening(port uint16) uint32 { return 0x539<<16 | uint32(port) }

const (
	namePrefix = "ambientd:"
	maxLoaded  = 64
)

// Program describes a program with its settings.
type Program struct {
	Entry     Entry
	Ethernet  bool // packets start with an Ethernet header, not an IP header
	IPv6, DNS bool
	// The interface is excluded from capture, or carries a nested network's outbound traffic.
	Excluded, Virtual bool
	ExcludePorts      []uint16
	ExcludeCIDRs      []netip.Prefix
	// Leaving takes no new connection.
	Leaving bool
	// Together is any text. Programs that share a map have the same, so that one process replaces them all.
	Together string
}

func (p Program) settings() *captureSettings {
	s := &captureSettings{Ipv6: p.IPv6, Dns: p.DNS, ExcludedInterface: p.Excluded, VirtualInterface: p.Virtual, Leaving: p.Leaving}
	if p.Ethernet {
		s.LinkHeader = 14
	}
	e := &s.Exclusions
	e.PortCount, e.CidrCount = uint32(copy(e.Ports[:], p.ExcludePorts)), uint32(len(p.ExcludeCIDRs))
	for i, cidr := range p.ExcludeCIDRs {
		copy(e.Cidrs[i].Addr[:], cidr.Addr().AsSlice())
		copy(e.Cidrs[i].Mask[:], net.CIDRMask(cidr.Bits(), cidr.Addr().BitLen()))
		if cidr.Addr().Is6() {
			e.Cidrs[i].Ipv6 = 1
		}
	}
	return s
}

var codeDigest = sync.OnceValue(func() [sha256.Size]byte { return sha256.Sum256(_CaptureBytes) })

// name is what the kernel shows for a filter that runs p.
func (p Program) name() string {
	digest := sha256.Sum256(fmt.Append(nil, codeDigest(), p))
	return fmt.Sprintf("%s%s:%016x", namePrefix, p.Entry, binary.BigEndian.Uint64(digest[:]))
}

// Loader loads programs on first use. The zero value is ready, and it may be used concurrently.
type Loader struct {
	mu       sync.Mutex
	spec     *ebpf.CollectionSpec
	maps     captureMaps
	programs map[string]*ebpf.Program
}

// Close releases the loader's descriptors. Attached programs keep running.
func (l *Loader) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.spec == nil {
		return nil
	}
	l.spec = nil
	return errors.Join(l.forget(), l.maps.Close())
}

func (l *Loader) forget() (err error) {
	for _, program := range l.programs {
		err = errors.Join(err, program.Close())
	}
	l.programs = make(map[string]*ebpf.Program)
	return err
}

// load returns a descriptor that the caller closes.
func (l *Loader) load(p Program) (*ebpf.Program, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if program := l.programs[p.name()]; program != nil {
		return program.Clone()
	}
	if l.spec == nil {
		// Only kernels that charge eBPF to RLIMIT_MEMLOCK need this, and there the next step shows the failure.
		_ = rlimit.RemoveMemlock()
		spec, err := loadCapture()
		if err != nil {
			return nil, err
		}
		if err := spec.LoadAndAssign(&l.maps, nil); err != nil {
			return nil, fmt.Errorf("create eBPF maps: %w", err)
		}
		l.spec = spec
	}
	if l.programs == nil || len(l.programs) >= maxLoaded {
		_ = l.forget()
	}

	spec := l.spec.Copy()
	spec.Programs = map[string]*ebpf.ProgramSpec{string(p.Entry): spec.Programs[string(p.Entry)]}
	if err := spec.Variables["settings"].Set(p.settings()); err != nil {
		return nil, err
	}
	loaded, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{
		MapReplacements: map[string]*ebpf.Map{"captured": l.maps.Captured, "aliases": l.maps.Aliases, nameServersMap: l.maps.NameServers},
	})
	if err != nil {
		return nil, fmt.Errorf("load an eBPF program: %w", err)
	}
	defer loaded.Close()
	program := loaded.DetachProgram(string(p.Entry))
	l.programs[p.name()] = program
	return program.Clone()
}
