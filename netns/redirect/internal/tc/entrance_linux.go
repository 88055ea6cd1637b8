package tc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// An entrance is a filter on lo's egress, which makes the packets with one mark arrive on another interface instead.
// It is classic BPF, so it needs no more privilege than nftables. Its handle is that interface's index.
const entrancePriority = 0x539

// Entrances lists the interfaces that have one, in order. h is lo's egress.
func (h Hook) Entrances() []int { return slices.Sorted(slices.Values(h.entrances)) }

// SetEntrances leaves one for each of the devices, and no other. It runs inside the namespace.
func (h Hook) SetEntrances(devices []int, markOf func(device int) uint32, ignoredBits uint32) error {
	for _, device := range devices {
		if slices.Contains(h.entrances, device) {
			continue
		}
		if err := h.addEntrance(device, markOf(device), ignoredBits); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("add a filter to %s: %w", h, err)
		}
	}
	for _, device := range h.entrances {
		if slices.Contains(devices, device) {
			continue
		}
		attrs := netlink.FilterAttrs{LinkIndex: h.Link.Attrs().Index, Parent: uint32(h.Direction), Handle: uint32(device), Priority: entrancePriority, Protocol: unix.ETH_P_ALL}
		if err := h.rt.FilterDel(&netlink.GenericFilter{FilterAttrs: attrs, FilterType: "bpf"}); err != nil {
			return fmt.Errorf("delete a filter from %s: %w", h, err)
		}
	}
	if len(devices) > 0 || len(h.entrances) == 0 {
		return nil
	}
	return h.deleteIdleQdisc()
}

func (h Hook) addEntrance(device int, mark, ignoredBits uint32) error {
	if err := h.addQdisc(); err != nil {
		return err
	}
	const packetMark = 1<<32 - 0x1000 + 20 // SKF_AD_OFF + SKF_AD_MARK
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: packetMark},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: ^ignoredBits},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: mark, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1},
		{Code: unix.BPF_RET | unix.BPF_K},
	}
	code, err := binary.Append(nil, binary.NativeEndian, program)
	if err != nil {
		return err
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(program))))
	options.AddRtAttr(nl.TCA_BPF_OPS, code)
	arrive := netlink.NewMirredAction(device)
	arrive.MirredAction = netlink.TCA_INGRESS_REDIR
	if err := netlink.EncodeActions(options.AddRtAttr(nl.TCA_BPF_ACT, nil), []netlink.Action{arrive}); err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{
		Ifindex: int32(h.Link.Attrs().Index), Parent: uint32(h.Direction), Handle: uint32(device),
		Info: netlink.MakeHandle(entrancePriority, nl.Swap16(unix.ETH_P_ALL)),
	})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
	request.AddData(options)
	_, err = request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
