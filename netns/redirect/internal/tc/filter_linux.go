package tc

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Direction is one of an interface's two hooks.
type Direction uint32

// The hooks.
const (
	Ingress Direction = netlink.HANDLE_MIN_INGRESS
	Egress  Direction = netlink.HANDLE_MIN_EGRESS
)

func (d Direction) String() string {
	if d == Ingress {
		return "ingress"
	}
	return "egress"
}

// Our filter goes first, since another may end the chain, and it lets the others run after it. Among filters of one
// priority the newest is first.
const priority = 1

// Hook is a place for a filter, and what it held when it was read.
type Hook struct {
	Link      netlink.Link
	Direction Direction

	rt    *netlink.Handle
	ours  []*netlink.BpfFilter
	first bool // ours[0] runs before all others

	entrances []int
}

// ReadHook lists a hook's filters.
func ReadHook(rt *netlink.Handle, link netlink.Link, direction Direction) (Hook, error) {
	h := Hook{Link: link, Direction: direction, rt: rt}
	filters, err := rt.FilterList(link, uint32(direction))
	if err != nil {
		return h, fmt.Errorf("list the filters on %s: %w", h, err)
	}
	for i, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && strings.HasPrefix(f.Name, namePrefix) {
			h.ours, h.first = append(h.ours, f), h.first || i == 0
		} else if ok && f.Priority == entrancePriority {
			h.entrances = append(h.entrances, int(f.Handle))
		}
	}
	return h, nil
}

func (h Hook) String() string { return fmt.Sprintf("the %s of %s", h.Direction, h.Link.Attrs().Name) }

// Attached reports whether any program of ours is there.
func (h Hook) Attached() bool { return len(h.ours) > 0 }

// Runs reports whether p is our one program there, and runs first. A nil p stands for none.
func (h Hook) Runs(p *Program) bool {
	if p == nil {
		return !h.Attached()
	}
	return len(h.ours) == 1 && h.first && h.ours[0].Name == p.name()
}

// Set makes Runs(p) true, with no moment at which neither the old program nor the new one runs.
func (h Hook) Set(l *Loader, p *Program) error {
	if h.Runs(p) {
		return nil
	}
	stale := h.ours
	if p != nil {
		var replace uint32
		if h.first && stale[0].Priority == priority {
			replace, stale = stale[0].Handle, stale[1:]
		}
		if err := h.attach(l, *p, replace); err != nil {
			return fmt.Errorf("attach to %s: %w", h, err)
		}
	}
	for _, f := range stale {
		if err := h.rt.FilterDel(&netlink.GenericFilter{FilterAttrs: f.FilterAttrs, FilterType: f.Type()}); err != nil {
			return fmt.Errorf("detach from %s: %w", h, err)
		}
	}
	return nil
}

// Clear removes our programs, and with the last filter on the interface the qdisc that held them.
func (h Hook) Clear() error {
	if !h.Attached() {
		return nil
	}
	if err := h.Set(nil, nil); err != nil {
		return err
	}
	return h.deleteIdleQdisc()
}

func (h Hook) deleteIdleQdisc() error {
	for _, direction := range []Direction{Ingress, Egress} {
		filters, err := h.rt.FilterList(h.Link, uint32(direction))
		if err != nil || len(filters) > 0 {
			return err
		}
	}
	return h.rt.QdiscDel(h.qdisc())
}

func (h Hook) qdisc() *netlink.Clsact {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: h.Link.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

// attach replaces the filter with the given handle, or adds one if that is 0.
func (h Hook) attach(l *Loader, p Program, handle uint32) error {
	program, err := l.load(p)
	if err != nil {
		return err
	}
	defer program.Close()
	if err := h.addQdisc(); err != nil {
		return err
	}
	return h.rt.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: h.Link.Attrs().Index, Parent: uint32(h.Direction), Handle: handle, Priority: priority, Protocol: unix.ETH_P_ALL,
		},
		Fd: program.FD(), Name: p.name(), DirectAction: true,
	})
}

func (h Hook) addQdisc() error {
	err := h.rt.QdiscAdd(h.qdisc())
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	// The older ingress qdisc takes the same place, and would run an egress filter on ingress.
	qdiscs, err := h.rt.QdiscList(h.Link)
	if slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "ingress" }) {
		return errors.New("an ingress qdisc is in the place of clsact")
	}
	return err
}
