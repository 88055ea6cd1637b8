package live

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/ambientd/ambientd/internal/sys/page"
)

// Like kubectl, both kinds of stream try WebSocket, and then SPDY.
func needsSPDY(err error) bool {
	return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
}

func (a clusterAccess) podRequest(in Instance, subresource string) *rest.Request {
	return a.api.Get().AbsPath("api/v1/namespaces", in.Namespace, "pods", in.Name, subresource)
}

// exec runs a command in the first container of an instance, and returns its output.
func (a clusterAccess) exec(ctx context.Context, in Instance, command []string) ([]byte, error) {
	request := a.podRequest(in, "exec").Param("container", in.container().Name).Param("stdout", "true").Param("stderr", "true")
	for _, word := range command {
		request.Param("command", word)
	}
	address := request.URL()
	newer, err := remotecommand.NewWebSocketExecutor(a.config, http.MethodGet, address.String())
	if err != nil {
		return nil, err
	}
	older, err := remotecommand.NewSPDYExecutor(a.config, http.MethodPost, address)
	if err != nil {
		return nil, err
	}
	executor, err := remotecommand.NewFallbackExecutor(newer, older, needsSPDY)
	if err != nil {
		return nil, err
	}
	var stdout, stderr bytes.Buffer
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr})
	switch {
	case err == nil:
		return stdout.Bytes(), nil
	case ctx.Err() == nil && stderr.Len() > 0: // After a cancellation the buffers may still be written to.
		return nil, fmt.Errorf("%.500s", bytes.TrimSpace(stderr.Bytes()))
	default:
		return nil, fmt.Errorf("exec in %s/%s: %w", in.Namespace, in.Name, err)
	}
}

// Get speaks HTTP on a forwarded stream. No local port is opened, so no other
// user of this machine can reach the admin interface meanwhile.
func (a clusterAccess) Get(ctx context.Context, in Instance, port int, path string) ([]byte, error) {
	conn, err := a.forward(ctx, in)
	if err != nil {
		return nil, fmt.Errorf("port-forward to %s/%s: %w", in.Namespace, in.Name, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	stream := func(kind string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(corev1.StreamType, kind)
		headers.Set(corev1.PortHeader, strconv.Itoa(port))
		headers.Set(corev1.PortForwardRequestIDHeader, "0")
		return conn.CreateStream(headers)
	}
	failures, err := stream(corev1.StreamTypeError)
	if err != nil {
		return nil, err
	}
	failures.Close()
	data, err := stream(corev1.StreamTypeData)
	if err != nil {
		return nil, err
	}
	failure := make(chan []byte, 1)
	go func() {
		text, _ := io.ReadAll(io.LimitReader(failures, 4<<10))
		failure <- text
		if len(text) > 0 {
			conn.Close()
		}
	}()
	body, err := fetch(ctx, data, fmt.Sprintf("http://localhost:%d%s", port, path))
	conn.Close()
	text := <-failure
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case err != nil && len(text) > 0:
		return nil, errors.New(string(text))
	}
	return body, err
}

func (a clusterAccess) forward(ctx context.Context, in Instance) (httpstream.Connection, error) {
	address := a.podRequest(in, "portforward").URL()
	newer, err := portforward.NewSPDYOverWebsocketDialerForStreaming(address, a.config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(a.config)
	if err != nil {
		return nil, err
	}
	older := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, address)

	// These dialers take no context.
	type dialled struct {
		conn httpstream.Connection
		err  error
	}
	done := make(chan dialled)
	go func() {
		conn, _, err := portforward.NewFallbackDialerForStreaming(newer, older, needsSPDY).Dial(portforward.PortForwardProtocolV1Name)
		select {
		case done <- dialled{conn, err}:
		case <-ctx.Done():
			if err == nil {
				conn.Close()
			}
		}
	}()
	select {
	case d := <-done:
		return d.conn, d.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func fetch(ctx context.Context, stream io.ReadWriter, address string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	if err := request.Write(stream); err != nil {
		return nil, err
	}
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(stream, maxAnswer)), request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return page.Read(response)
}
