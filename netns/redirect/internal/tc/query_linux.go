package tc

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/cilium/ebpf"
)

const nameServersMap = "name_servers"

// NameServer returns where a DNS query was going before the OnLoopback program on h rewrote it. id is 0 for TCP.
func (h Hook) NameServer(protocol uint8, client netip.AddrPort, id uint16) (netip.Addr, error) {
	if !h.Attached() {
		return netip.Addr{}, errors.New("the eBPF backend is not attached")
	}
	program, err := ebpf.NewProgramFromID(ebpf.ProgramID(h.ours[0].Id))
	if err != nil {
		return netip.Addr{}, err
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return netip.Addr{}, err
	}
	ids, _ := info.MapIDs()
	for _, mapID := range ids {
		m, err := ebpf.NewMapFromID(mapID)
		if err != nil {
			return netip.Addr{}, err
		}
		defer m.Close()
		if m.Type() != ebpf.LRUHash {
			continue
		}
		// This is struct query.
		key := make([]byte, 16, 24)
		copy(key, client.Addr().AsSlice())
		key = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(key, client.Port()), id)
		var server [16]byte
		if err := m.Lookup(binary.NativeEndian.AppendUint32(key, uint32(protocol)), &server); err != nil {
			return netip.Addr{}, err
		}
		addr, _ := netip.AddrFromSlice(server[:client.Addr().BitLen()/8])
		return addr, nil
	}
	return netip.Addr{}, errors.New("DNS is not captured")
}
