package sandbox

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/sys/page"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

// socket sends a request that is answered with a non-blocking socket.
func (s *Sandbox) socket(ctx context.Context, req request) (int, error) {
	_, fds, err := s.call(ctx, req)
	if err != nil {
		return -1, err
	}
	if len(fds) != 1 {
		rawfd.CloseAll(fds)
		return -1, errors.New("the sandbox's supervisor sent no socket")
	}
	return fds[0], nil
}

// Dialer returns a dialer whose connections start inside target. It resolves
// names with the sandbox's DNS, which needs them in full.
func (s *Sandbox) Dialer(target string) *net.Dialer {
	control := func(ctx context.Context, network, _ string, conn syscall.RawConn) error {
		return s.transplant(ctx, target, network, conn)
	}
	return &net.Dialer{
		ControlContext: control,
		Resolver: &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return (&net.Dialer{ControlContext: control}).DialContext(ctx, network, DNSAddr)
		}},
	}
}

// Dial opens a TCP or UDP connection from inside target.
func (s *Sandbox) Dial(ctx context.Context, target, network, address string) (net.Conn, error) {
	return s.Dialer(target).DialContext(ctx, network, address)
}

// Listen listens for TCP inside target.
func (s *Sandbox) Listen(ctx context.Context, target, network, address string) (net.Listener, error) {
	return s.ListenConfig(ctx, target).Listen(ctx, network, address)
}

// ListenConfig makes TCP and UDP sockets that listen inside target.
func (s *Sandbox) ListenConfig(ctx context.Context, target string) *net.ListenConfig {
	return &net.ListenConfig{Control: func(network, _ string, conn syscall.RawConn) error {
		return s.transplant(ctx, target, network, conn)
	}}
}

// transplant puts a socket of target in the place of the one that
// package net has just made, and has not yet bound or given to its poller.
func (s *Sandbox) transplant(ctx context.Context, target, network string, conn syscall.RawConn) error {
	req := socketRequest{Domain: unix.AF_INET}
	options := [][2]int{{unix.SOL_SOCKET, unix.SO_REUSEADDR}}
	switch {
	case strings.HasPrefix(network, "tcp"):
		req.Type = unix.SOCK_STREAM
	case strings.HasPrefix(network, "udp"):
		req.Type = unix.SOCK_DGRAM
	default:
		return net.UnknownNetworkError(network)
	}
	if strings.HasSuffix(network, "6") {
		req.Domain = unix.AF_INET6
		options = append(options, [2]int{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY})
	}
	inside, err := s.socket(ctx, request{Target: target, Socket: &req})
	if err != nil {
		return err
	}
	defer unix.Close(inside)
	return rawfd.Control(conn, func(fd int) error {
		for _, option := range options {
			value, err := unix.GetsockoptInt(fd, option[0], option[1])
			if err != nil {
				return err
			}
			if err := unix.SetsockoptInt(inside, option[0], option[1], value); err != nil {
				return err
			}
		}
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		defer unix.CloseOnExec(fd)
		return unix.Dup2(inside, fd)
	})
}

// Get fetches url from inside target. Any status but 200 is an error.
func (s *Sandbox) Get(ctx context.Context, target, url string) ([]byte, error) {
	return get(ctx, s.Dialer(target).DialContext, url)
}

func get(ctx context.Context, dial func(ctx context.Context, network, address string) (net.Conn, error), url string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return page.Read(resp)
}
