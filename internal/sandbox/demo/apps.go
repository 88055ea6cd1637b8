package demo

// The applications in the demo's pods are goroutines with sockets in those pods.

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"
)

const (
	secret  = "4242-4242-4242-4242"
	request = "GET /order?card=" + secret + " HTTP/1.1\r\nHost: db\r\n\r\n"
)

func (d *demo) closeAtEnd(ctx context.Context, c io.Closer) {
	d.tasks.Go(func() {
		<-ctx.Done()
		c.Close()
	})
}

func (d *demo) listen(ctx context.Context, port uint16) (net.Listener, error) {
	return d.sandbox.Listen(ctx, server, "tcp", fmt.Sprintf(":%d", port))
}

func (d *demo) dial(ctx context.Context, port uint16) (net.Conn, error) {
	conn, err := d.sandbox.Dial(ctx, client, "tcp", netip.AddrPortFrom(d.db.IPs[0], port).String())
	if err == nil {
		d.closeAtEnd(ctx, conn)
	}
	return conn, err
}

// serveOrders answers each request with the source address that the server saw.
func (d *demo) serveOrders(ctx context.Context) error {
	listener, err := d.listen(ctx, httpPort)
	if err != nil {
		return err
	}
	var orders atomic.Int64
	app := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "order %d taken from %s", orders.Add(1), r.RemoteAddr)
	})}
	d.closeAtEnd(ctx, app)
	d.tasks.Go(func() { _ = app.Serve(listener) })
	return nil
}

// httpConn is one connection, which a client that redials would not guarantee.
type httpConn struct {
	net.Conn
	reader *bufio.Reader
}

func (d *demo) dialOrders(ctx context.Context) (*httpConn, error) {
	conn, err := d.dial(ctx, httpPort)
	if err != nil {
		return nil, err
	}
	return &httpConn{conn, bufio.NewReader(conn)}, nil
}

func (c *httpConn) order() (string, error) {
	if _, err := io.WriteString(c, request); err != nil {
		return "", fmt.Errorf("sending the request: %w", err)
	}
	response, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return "", fmt.Errorf("reading the answer: %w", err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprintf("%s, %s", response.Status, printable(body)), err
}

// sendBulk sends for a while, and returns how much arrived and how long that took.
func (d *demo) sendBulk(ctx context.Context, duration time.Duration) (size int64, took time.Duration, err error) {
	const chunk = 128 << 10
	listener, err := d.listen(ctx, bulkPort)
	if err != nil {
		return 0, 0, err
	}
	d.closeAtEnd(ctx, listener)
	sender, err := d.dial(ctx, bulkPort)
	if err != nil {
		return 0, 0, err
	}
	receiver, err := listener.Accept()
	if err != nil {
		return 0, 0, err
	}
	d.closeAtEnd(ctx, receiver)

	began := time.Now()
	d.tasks.Go(func() {
		defer sender.Close()
		for data := make([]byte, chunk); time.Since(began) < duration; {
			if _, err := sender.Write(data); err != nil {
				return
			}
		}
	})
	for buffer := make([]byte, chunk); ; {
		n, err := receiver.Read(buffer)
		size += int64(n)
		if errors.Is(err, io.EOF) {
			return size, time.Since(began), nil
		} else if err != nil {
			return 0, 0, err
		}
	}
}
