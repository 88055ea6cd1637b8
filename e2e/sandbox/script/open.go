package script

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// fullFor is how long a connect is watched while the backlog is full. It must not end, however long that is.
const fullFor = 200 * time.Millisecond

func (p *player) listen(ctx context.Context) (err error) {
	var socket harness.Socket
	network, host, loopback := "tcp6", "", "::1"
	if p.Server.IP.Is4() {
		network, loopback = "tcp4", "127.0.0.1"
	}
	switch p.script.listen {
	case onNothing:
		return nil
	case onBothFamilies:
		network = "tcp"
	case onAddress:
		host = p.Server.IP.String()
	case onInterface:
		socket.Device = "eth0"
	case onLoopback:
		host = loopback
	}
	p.listener, err = socket.Listen(ctx, p.Sandbox, p.Server.Name, network, net.JoinHostPort(host, fmt.Sprint(p.Dialled.Port())))
	return err
}

// fillBacklog leaves no room in the listener's queue, by a connection from the server's own pod.
func (p *player) fillBacklog(ctx context.Context) (filler net.Conn, err error) {
	if err := rawfd.Use(p.listener, func(fd int) error { return unix.Listen(fd, 0) }); err != nil {
		return nil, err
	}
	filler, err = p.Sandbox.Dial(ctx, p.Server.Name, "tcp", netip.AddrPortFrom(p.Server.IP, p.Dialled.Port()).String())
	if err != nil {
		return nil, err
	}
	err = expect.Usual.Poll(ctx, "a full backlog", func(context.Context) error {
		return rawfd.Use(p.listener, func(fd int) error {
			// For a listener, Unacked is the length of its queue.
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err == nil && info.Unacked == 0 {
				err = errors.New("it is empty")
			}
			return err
		})
	})
	if err != nil {
		filler.Close()
		return nil, err
	}
	return filler, nil
}

func (p *player) dial(ctx context.Context) error {
	var socket harness.Socket
	if p.script.bind == toInterface {
		socket.Device = "eth0"
	}
	dialer := socket.Dialer(p.Sandbox, p.Client.Name)
	switch p.script.bind {
	case toAddress:
		dialer.LocalAddr = &net.TCPAddr{IP: p.Client.IP.AsSlice()}
	case toPort:
		dialer.LocalAddr = &net.TCPAddr{Port: int(p.Dialled.Port())}
	}
	conn, err := dialer.DialContext(ctx, "tcp", p.Dialled.String())
	if err == nil {
		p.ends[client] = p.newEnd(client, conn.(*net.TCPConn))
	}
	return err
}

// connect records how the client's connect ends. An error is the test's own.
func (p *player) connect(ctx context.Context) error {
	if p.script.backlog != hasRoom && p.script.backlog != neverAccepts {
		return p.connectToFullBacklog(ctx)
	}
	p.note("client: connect: %s", harness.Outcome(p.dial(ctx)))
	if p.script.backlog == neverAccepts {
		return p.listener.Close()
	}
	return nil
}

func (p *player) connectToFullBacklog(ctx context.Context) error {
	filler, err := p.fillBacklog(ctx)
	if err != nil {
		return err
	}
	defer filler.Close()
	dialling, giveUp := context.WithCancel(ctx)
	defer giveUp()
	dialled := make(chan error, 1)
	go func() { dialled <- p.dial(dialling) }()
	select {
	case err := <-dialled:
		p.note("client: connect, while the backlog is full: %s", harness.Outcome(err))
		return nil
	case <-time.After(fullFor):
	}
	switch p.script.backlog {
	case fullThenRoom:
		var first net.Conn
		if first, err = p.listener.Accept(); err == nil {
			err = first.Close()
		}
	case fullThenGone:
		err = p.listener.Close()
	default:
		giveUp()
	}
	p.note("client: connect: %s", harness.Outcome(<-dialled))
	return err
}

// accept reports whether the server got a connection.
func (p *player) accept() bool {
	_ = p.listener.SetDeadline(p.deadline)
	conn, err := p.listener.AcceptTCP()
	if err != nil {
		p.note("server: accept: %s", harness.Outcome(err))
		return false
	}
	p.ends[server] = p.newEnd(server, conn)
	p.note("server: accept: from %s to %s", p.name(conn.RemoteAddr()), p.name(conn.LocalAddr()))
	return true
}

// name describes an address in a way that is the same on every stage.
func (p *player) name(address net.Addr) string {
	switch address.(*net.TCPAddr).AddrPort().Addr().Unmap() {
	case p.Client.IP:
		return "the client's address"
	case p.Server.IP:
		return "the server's address"
	}
	return address.String()
}
