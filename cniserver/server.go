package cniserver

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
)

const (
	maxCalls = 256
	// ioTimeout bounds reading a request and writing a reply.
	ioTimeout = 10 * time.Second
	// maxCallTime bounds a call, whatever its plugin asks for.
	maxCallTime = 10 * time.Minute
)

// ErrTryAgain marks a failure that is expected to pass. An error that wraps it,
// or a context's error, reaches the runtime as CNI error 11; others as 999.
var ErrTryAgain = errors.New("try again later")

// Handler is the agent behind a [Server]. Its methods are called concurrently.
// Their context ends shortly before the plugin would give up, or when it dies.
// A call is repeated if the agent stops before answering it.
type Handler interface {
	// Add returns nil once the sandbox is captured, or is known not to belong in
	// the mesh. It must refuse the host's network namespace.
	Add(ctx context.Context, sandbox Sandbox) error
	// Del releases a sandbox, which may be unknown, or may have been replaced by
	// a newer one of the same pod.
	Del(ctx context.Context, sandbox Sandbox) error
	// Check returns an error if the sandbox is not as Add should have left it.
	// With [ErrTryAgain] or a context's error, the sandbox passes.
	Check(ctx context.Context, sandbox Sandbox) error
	// GC releases the network's sandboxes that are not in valid.
	GC(ctx context.Context, network string, valid []Attachment) error
	// Status returns an error if Add cannot be served. It is called only if
	// [PluginConfig.StatusGrace] is set. A lasting error then makes the node
	// NotReady, so it must not depend on anything that needs a pod network.
	Status(ctx context.Context) error
}

// ServerConfig configures a [Server]. Only Handler is required.
type ServerConfig struct {
	// Path is the socket file. The default is [DefaultSocket].
	Path    string
	Handler Handler
	// Observe, if set, is told of each call: its command (ADD, DEL, CHECK, GC or
	// STATUS), its CNI error code or 0, and how long the handler took.
	Observe func(command string, code uint, took time.Duration)
	// Logger also receives the plugin's records, with scope=cni-plugin.
	Logger *slog.Logger
}

// Server is the agent's end of the plugin's socket.
type Server struct {
	config ServerConfig
}

// NewServer returns a Server that opens nothing until Run.
func NewServer(config ServerConfig) *Server {
	config.Path = cmp.Or(config.Path, DefaultSocket)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if config.Observe == nil {
		config.Observe = func(string, uint, time.Duration) {}
	}
	return &Server{config: config}
}

// Run serves root, and the user that the process runs as, until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	s.replaySpool(ctx)
	socket := nodesock.Server{
		Network: "unix", Path: s.config.Path, MaxConns: maxCalls,
		Handle: s.serve, Logger: s.config.Logger,
	}
	return socket.Run(ctx)
}

func (s *Server) serve(ctx context.Context, conn *net.UnixConn) {
	if conn.SetReadDeadline(time.Now().Add(ioTimeout)) != nil {
		return
	}
	req, err := decodeMessage[request](conn)
	if errors.Is(err, io.EOF) || ctx.Err() != nil {
		return
	}
	if err == nil {
		s.replaySpool(ctx)
		s.replay(ctx, req.Logs)
		err = req.validate()
	}
	if err != nil {
		s.config.Logger.Warn("refused a malformed CNI call", "error", err)
		reply(conn, response{Code: types.ErrDecodingFailure, Message: "the node agent cannot read the call: " + err.Error()})
		return
	}
	if req.Command == commandLog || conn.SetReadDeadline(time.Time{}) != nil {
		return
	}

	call, cancel := context.WithTimeout(ctx, handlerTime(req.TimeoutMillis))
	var watching sync.WaitGroup
	watching.Go(func() {
		// The plugin sends nothing more, so this ends when the runtime kills it.
		_, _ = io.CopyN(io.Discard, conn, maxMessage)
		cancel()
	})
	defer watching.Wait()
	defer conn.Close()

	start := time.Now()
	err = s.dispatch(call, &req)
	if err != nil && ctx.Err() != nil {
		// With no reply, the plugin asks the next agent.
		return
	}
	resp := responseFor(err)
	s.config.Observe(req.Command, resp.Code, time.Since(start))
	reply(conn, resp)
}

// handlerTime leaves a tenth of the plugin's patience for the reply, so that
// the user sees the handler's reason and not a bare timeout.
func handlerTime(timeoutMillis int64) time.Duration {
	if timeoutMillis <= 0 || timeoutMillis > maxCallTime.Milliseconds() {
		return maxCallTime
	}
	return time.Duration(timeoutMillis) * time.Millisecond * 9 / 10
}

func (s *Server) dispatch(ctx context.Context, req *request) error {
	h := s.config.Handler
	switch req.Command {
	case commandAdd:
		return h.Add(ctx, req.Sandbox)
	case commandDel:
		return h.Del(ctx, req.Sandbox)
	case commandCheck:
		return h.Check(ctx, req.Sandbox)
	case commandGC:
		return h.GC(ctx, req.Network, req.Valid)
	default:
		return h.Status(ctx)
	}
}

func responseFor(err error) response {
	switch {
	case err == nil:
		return response{OK: true}
	case errors.Is(err, ErrTryAgain), errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return response{Code: types.ErrTryAgainLater, Message: err.Error()}
	default:
		return response{Code: types.ErrInternal, Message: err.Error()}
	}
}

// reply drops its errors: a plugin that gets no reply asks again or fails.
func reply(conn *net.UnixConn, resp response) {
	_ = conn.SetWriteDeadline(time.Now().Add(ioTimeout))
	_ = json.NewEncoder(conn).Encode(resp)
}
