package lab

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"runtime"

	"github.com/vishvananda/netns"
)

// NetNS returns the path of the fabric's network namespace. To add a host that
// is outside the cluster, put one end of a veth pair there, on the bridge br0.
func (c *Cluster) NetNS() string { return c.netns }

// DialContext dials a literal address from inside the fabric.
func (c *Cluster) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = c.inFabric(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen listens inside the fabric.
func (c *Cluster) Listen(network, address string) (l net.Listener, err error) {
	err = c.inFabric(func() error {
		l, err = net.Listen(network, address)
		return err
	})
	return l, err
}

// HTTPClient returns a client that dials from inside the fabric.
func (c *Cluster) HTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: c.DialContext, DisableKeepAlives: true}}
}

func (c *Cluster) inFabric(f func() error) error {
	if c.Foreign() {
		return ErrForeign
	}
	done := make(chan error, 1)
	go func() {
		// The thread stays locked, so it ends with this goroutine.
		runtime.LockOSThread()
		ns, err := netns.GetFromPath(c.netns)
		if err == nil {
			defer ns.Close()
			err = netns.Set(ns)
		}
		if err != nil {
			done <- fmt.Errorf("entering the cluster's network: %w", err)
			return
		}
		done <- f()
	}()
	return <-done
}
