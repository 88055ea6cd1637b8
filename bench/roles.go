package main

// The benchmark runs its own program inside the pods, in these roles.

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"

	"github.com/ambientd/ambientd/internal/sandbox"
)

const roleVariable = "AMBIENTD_BENCH_ROLE"

func roleCommand(role string, args ...string) sandbox.Command {
	// Without a name, starting the command fails and says so.
	self, _ := os.Executable()
	return sandbox.Command{Args: append([]string{self}, args...), Env: []string{roleVariable + "=" + role}}
}

func playRole(role string, args []string) error {
	switch role {
	case "serve":
		return serve()
	case "relay":
		return relay(args)
	case "connect":
		return connectRepeatedly(args)
	}
	return fmt.Errorf("unknown role %q", role)
}

func serve() error {
	failed := make(chan error)
	go func() {
		failed <- accept(fmt.Sprint(":", echoPort), func(conn *net.TCPConn) {
			_, _ = io.CopyBuffer(onlyWriter{conn}, onlyReader{conn}, make([]byte, 4*messageSize))
		})
	}()
	go func() {
		// The server closes first, so that TIME_WAIT does not use up the client's ports.
		failed <- accept(fmt.Sprint(":", oncePort), func(conn *net.TCPConn) {
			message := make([]byte, messageSize)
			if _, err := io.ReadFull(conn, message); err == nil {
				_, _ = conn.Write(message)
			}
		})
	}()
	go func() {
		page := make([]byte, 1024)
		failed <- http.ListenAndServe(fmt.Sprint(":", httpPort), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/octet-stream")
			_, _ = w.Write(page)
		}))
	}()
	return <-failed
}

// relay forwards each FROM=TO through its own memory, as anything that encrypts must.
func relay(routes []string) error {
	type buffer [128 << 10]byte
	buffers := sync.Pool{New: func() any { return new(buffer) }}
	forward := func(to, from *net.TCPConn) {
		b := buffers.Get().(*buffer)
		defer buffers.Put(b)
		_, _ = io.CopyBuffer(onlyWriter{to}, onlyReader{from}, b[:])
		_ = to.CloseWrite()
	}
	failed := make(chan error)
	for _, route := range routes {
		from, to, _ := strings.Cut(route, "=")
		go func() {
			failed <- accept(from, func(client *net.TCPConn) {
				server, err := net.Dial("tcp", to)
				if err != nil {
					return
				}
				defer server.Close()
				var back sync.WaitGroup
				defer back.Wait()
				back.Go(func() { forward(client, server.(*net.TCPConn)) })
				forward(server.(*net.TCPConn), client)
			})
		}()
	}
	return <-failed
}

// These hide the methods that would make io.Copy splice.
type (
	onlyReader struct{ io.Reader }
	onlyWriter struct{ io.Writer }
)

func accept(address string, handle func(*net.TCPConn)) error {
	var config net.ListenConfig
	// Go's listeners are MPTCP by default, which few applications' are.
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.(*net.TCPListener).AcceptTCP()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			handle(conn)
		}()
	}
}
