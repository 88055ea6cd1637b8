package tripwire

import (
	"context"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func newBell(t *testing.T) *Bell {
	b, err := NewBell()
	expect.NoError(t, err)
	t.Cleanup(func() { _ = b.Close() })
	return b
}

func TestTheBellRingsOnlyWhileAWireIsTripped(t *testing.T) {
	bell, ns := newBell(t), nstest.New(t)
	wire, err := New(ns, bell)
	expect.NoError(t, err)
	defer wire.Close()
	silent := func() (silent bool) {
		expect.NoError(t, bell.raw.Control(func(fd uintptr) { silent = !rings(fd) }))
		return silent
	}
	// The kernel announces lo's IPv6 address in the background.
	expect.Eventually(t, "a reset silences the bell", func() bool { wire.Reset(); return silent() })

	rang := make(chan bool)
	go func() { rang <- bell.Wait(t.Context()) }()
	nstest.Do(t, ns, func() error { return netlink.LinkSetMTU(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}, 9000) })
	expect.Equal(t, "a change ends the wait", <-rang, true)
	expect.Equal(t, "it rings on while nobody resets the wire", bell.Wait(t.Context()), true)

	wire.Close()
	expect.Equal(t, "a closed wire is silent", silent(), true)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	expect.Equal(t, "a wait that is cancelled", bell.Wait(ctx), false)
}
