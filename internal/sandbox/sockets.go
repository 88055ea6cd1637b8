package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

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

func (s *Sandbox) socketsIn(ctx context.Context, target string) func(socketRequest) (int, error) {
	return func(req socketRequest) (int, error) { return s.socket(ctx, request{Target: target, Socket: &req}) }
}

// Dialer returns a dialer whose connections start inside target. It resolves
// names with the sandbox's DNS, which needs them in full.
func (s *Sandbox) Dialer(target string) *net.Dialer {
	control := func(ctx context.Context, network, _ string, conn syscall.RawConn) error {
		return transplant(network, conn, s.socketsIn(ctx, target))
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
	return s.listenConfig(ctx, target).Listen(ctx, network, address)
}

// ListenPacket listens for UDP inside target.
func (s *Sandbox) ListenPacket(ctx context.Context, target, network, address string) (net.PacketConn, error) {
	return s.listenConfig(ctx, target).ListenPacket(ctx, network, address)
}

func (s *Sandbox) listenConfig(ctx context.Context, target string) *net.ListenConfig {
	return &net.ListenConfig{Control: func(network, _ string, conn syscall.RawConn) error {
		return transplant(network, conn, s.socketsIn(ctx, target))
	}}
}

// transplant puts a socket of another namespace in the place of the one that
// package net has just made, and has not yet bound or given to its poller.
func transplant(network string, conn syscall.RawConn, socket func(socketRequest) (int, error)) error {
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
	inside, err := socket(req)
	if err != nil {
		return err
	}
	defer unix.Close(inside)
	controlErr := conn.Control(func(fd uintptr) {
		for _, option := range options {
			var value int
			if value, err = unix.GetsockoptInt(int(fd), option[0], option[1]); err != nil {
				return
			}
			if err = unix.SetsockoptInt(inside, option[0], option[1], value); err != nil {
				return
			}
		}
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		err = unix.Dup2(inside, int(fd))
		unix.CloseOnExec(int(fd))
	})
	return errors.Join(controlErr, err)
}

// HTTPClient returns a client that makes a new connection from inside target
// for each request.
func (s *Sandbox) HTTPClient(target string) *http.Client { return httpClient(s.Dialer(target)) }

// Get fetches url from inside target. Any status but 200 is an error.
func (s *Sandbox) Get(ctx context.Context, target, url string) ([]byte, error) {
	return get(ctx, s.HTTPClient(target), url)
}

func httpClient(dialer *net.Dialer) *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
}

func get(ctx context.Context, client *http.Client, url string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s: %.200s", url, resp.Status, strings.TrimSpace(string(body)))
	}
	return body, err
}
