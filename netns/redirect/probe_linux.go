package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/netns"
)

const probeTimeout = 5 * time.Second

// probeFeatures falls back on the process's own namespace, since capturing that takes less privilege than making one.
func (r *Redirector) probeFeatures() error {
	ns, err := netns.New()
	scratch := err == nil
	if !scratch {
		ns, err = netns.Host()
	}
	if err != nil {
		return err
	}
	defer ns.Close()
	r.features, err = findFeatures(ns)
	r.features.entry = scratch && r.features.routing && r.visit(ns, "try a filter", func(v *visit) error {
		return errors.Join(v.setEntrances([]int{loopbackIndex}), v.applyTables(entryTable([]entrance{{loopbackIndex, netip.MustParsePrefix("192.0.2.1/24")}})))
	}) == nil
	r.features.sysctls = ns.Do(func() error { return setSysctl(earlyDemux, sysctl(earlyDemux)) }) == nil
	return err
}

// probe tries a backend in a scratch namespace. That also has the kernel load its modules before the first pod waits.
func (r *Redirector) probe(backend Backend) error {
	scratch, err := netns.New()
	if err != nil && backend == NFTables {
		// Capturing the process's own namespace takes less privilege than making one. Apply will tell.
		return nil
	}
	if err == nil {
		defer scratch.Close()
		err = r.visit(scratch, "try it", func(v *visit) error {
			c := Config{IPv6: true, DNS: true}
			if err := addRoutes(v.rt, c); err != nil {
				return err
			}
			if backend == NFTables {
				return v.applyTables(v.natTables(c, false)...)
			}
			var err error
			if v.hooks, err = readHooks(v.rt); err != nil {
				return err
			}
			if err := v.applyEBPF(&r.loader, c); err != nil {
				return err
			}
			return r.reachSharedListener()
		})
	}
	if err != nil {
		return fmt.Errorf("capture with %s is %w: %w", backend, ErrNotSupported, err)
	}
	return nil
}

// reachSharedListener checks what no feature flag shows: that a packet can be assigned to a listener with
// SO_REUSEPORT, which proxies use to overlap in an upgrade.
func (r *Redirector) reachSharedListener() error {
	with := func(options map[int]int) func(string, string, syscall.RawConn) error {
		return func(_, _ string, raw syscall.RawConn) error {
			return rawfd.Control(raw, func(fd int) (err error) {
				for option, value := range options {
					err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, value))
				}
				return err
			})
		}
	}
	config := net.ListenConfig{Control: with(map[int]int{unix.SO_REUSEPORT: 1, unix.SO_MARK: ProxyMark})}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", fmt.Sprintf("127.0.0.1:%d", OutboundPort))
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := r.sharer.Share(1); err != nil {
		return err
	}
	dialer := net.Dialer{Timeout: probeTimeout, Control: with(map[int]int{unix.SO_MARK: ReturnMark})}
	conn, err := dialer.Dial("tcp4", "127.0.0.1:9")
	if err != nil {
		return fmt.Errorf("a connection did not reach a listener with SO_REUSEPORT, which needs Linux 6.6: %w", err)
	}
	return conn.Close()
}
