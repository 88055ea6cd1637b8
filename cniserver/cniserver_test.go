package cniserver

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
)

// handlerFunc sees the sandbox of ADD, DEL and CHECK.
type handlerFunc func(context.Context, Sandbox) error

func (h handlerFunc) Add(ctx context.Context, s Sandbox) error       { return h(ctx, s) }
func (h handlerFunc) Del(ctx context.Context, s Sandbox) error       { return h(ctx, s) }
func (h handlerFunc) Check(ctx context.Context, s Sandbox) error     { return h(ctx, s) }
func (h handlerFunc) GC(context.Context, string, []Attachment) error { return nil }
func (h handlerFunc) Status(context.Context) error                   { return nil }

// exchange sends raw bytes to a server's connection handler, and returns its reply.
func exchange(t *testing.T, config ServerConfig, message []byte, hangUp bool) (response, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	var conns [2]*net.UnixConn
	for i, fd := range fds {
		f := os.NewFile(uintptr(fd), "pair")
		conn, err := net.FileConn(f)
		if err := errors.Join(err, f.Close()); err != nil {
			t.Fatal(err)
		}
		conns[i] = conn.(*net.UnixConn)
	}
	defer conns[0].Close()
	go func() {
		_, _ = conns[0].Write(message)
		if hangUp {
			_ = conns[0].CloseWrite()
		}
	}()
	config.Path = filepath.Join(t.TempDir(), "cni.sock")
	NewServer(config).serve(t.Context(), conns[1])
	conns[1].Close()
	return decodeMessage[response](conns[0])
}

func addCall(netns, more string) string {
	return fmt.Sprintf(`{"command":"ADD","sandbox":{"containerID":"c","podName":"web","podNamespace":"shop","netns":%q}%s}`, netns, more)
}

func TestMalformedCallsNeverReachTheHandler(t *testing.T) {
	config := ServerConfig{Handler: handlerFunc(func(_ context.Context, s Sandbox) error {
		t.Errorf("the handler got %+v", s)
		return nil
	})}
	for message, want := range map[string]string{
		"POST /cmdadd HTTP/1.1\r\n":                      "invalid character",
		`{"command":"ADD"`:                               "unexpected EOF",
		`{"command":"REBOOT"}`:                           "unknown command",
		`{"command":"ADD"}`:                              "must name a pod",
		addCall("", ""):                                  "clean absolute path",
		addCall("netns/a", ""):                           "clean absolute path",
		addCall("/var/run/netns/../a", ""):               "clean absolute path",
		addCall("/a", `,"sandbox":{"ips":[""]}`):         "addresses is empty",
		addCall("/"+strings.Repeat("a", maxMessage), ""): "longer than",
	} {
		resp, err := exchange(t, config, []byte(message), true)
		if err != nil || resp.OK || resp.Code != types.ErrDecodingFailure || !strings.Contains(resp.Message, want) {
			t.Errorf("%.60q: got %+v, %v; want an error about %q", message, resp, err, want)
		}
	}
}

func TestHandlersOwnReasonSurvivesATimeout(t *testing.T) {
	var observed string
	resp, err := exchange(t, ServerConfig{
		Handler: handlerFunc(func(ctx context.Context, _ Sandbox) error {
			<-ctx.Done()
			return fmt.Errorf("waiting for a proxy: %w", ctx.Err())
		}),
		Observe: func(command string, code uint, _ time.Duration) { observed = fmt.Sprint(command, " ", code) },
	}, []byte(addCall("/a", `,"timeoutMillis":10,"fieldOfALaterRelease":true`)), false)
	if err != nil || resp.Code != types.ErrTryAgainLater || !strings.Contains(resp.Message, "waiting for a proxy") || observed != "ADD 11" {
		t.Fatalf("got %+v, %v; observed %q", resp, err, observed)
	}
}

func TestOnlyAStatedYesIsSuccess(t *testing.T) {
	for _, reply := range []string{`{}`, `null`, `{"code":0}`, `{"ok":false}`} {
		resp, err := decodeMessage[response](strings.NewReader(reply))
		if err != nil || resp.verdict() == nil {
			t.Errorf("%s: verdict %v, error %v", reply, resp.verdict(), err)
		}
	}
}

func TestSpoolIsBounded(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "cni.sock")
	record := fmt.Appendf(nil, `{"level":"ERROR","msg":%q}`, strings.Repeat("x", 4000))
	for range 100 {
		records{record}.spool(socket)
	}
	var log bytes.Buffer
	s := NewServer(ServerConfig{Path: socket, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	s.replaySpool(t.Context())
	s.replaySpool(t.Context())
	if got, want := strings.Count(log.String(), "level=ERROR"), maxSpool/(len(record)+1); got != want {
		t.Fatalf("%d records were logged, want %d", got, want)
	}
}

func TestPreviousResultIsPassedOn(t *testing.T) {
	for name, c := range map[string]struct{ config, result, ips string }{
		"none":                 {`{"cniVersion":"1.0.0"}`, `{"cniVersion":"1.0.0"}`, "[]"},
		"none, and no version": {`{}`, `{"cniVersion":"0.1.0"}`, "[]"},
		"none, in 0.2.0":       {`{"cniVersion":"0.2.0"}`, `{"cniVersion":"0.2.0"}`, "[]"},
		"dual stack, with keys we do not know": {
			`{"cniVersion":"1.1.0","prevResult":{"cniVersion":"1.1.0","ips":[{"address":"10.0.0.2/24"},{"address":"fd00::2/64"},{"address":"127.0.0.1/8"}],"vendor":9007199254740993}}`,
			`{"cniVersion":"1.1.0","ips":[{"address":"10.0.0.2/24"},{"address":"fd00::2/64"},{"address":"127.0.0.1/8"}],"vendor":9007199254740993}`,
			"[10.0.0.2 fd00::2]",
		},
		"old layout, with no version": {
			`{"cniVersion":"0.2.0","prevResult":{"ip4":{"ip":"10.0.0.2/24"},"ip6":{"ip":"fd00::2/64"}}}`,
			`{"cniVersion":"0.2.0","ip4":{"ip":"10.0.0.2/24"},"ip6":{"ip":"fd00::2/64"}}`,
			"[10.0.0.2 fd00::2]",
		},
		"another version": {
			`{"cniVersion":"1.0.0","prevResult":{"cniVersion":"0.3.1","ips":[{"version":"4","address":"10.0.0.2/24"}]}}`,
			`{"cniVersion":"1.0.0","ips":[{"address":"10.0.0.2/24"}]}`,
			"[10.0.0.2]",
		},
	} {
		in, err := parseInput(&skel.CmdArgs{StdinData: []byte(c.config)})
		if err != nil || string(in.result) != c.result || fmt.Sprint(in.sandbox.IPs) != c.ips {
			t.Errorf("%s: got %s, %v, %v", name, in.result, in.sandbox.IPs, err)
		}
	}
}

func FuzzCalls(f *testing.F) {
	f.Add([]byte(addCall("/var/run/netns/a", `,"timeoutMillis":9223372036854775807`)))
	f.Add([]byte(addCall("/a/../b", `,"logs":[{"level":"WARN","msg":"a\nb","n":1},null,7]`)))
	f.Add([]byte(`{"command":"GC","network":"pods","valid":[{"containerID":"c"}]}`))
	f.Add([]byte(`{"command":"DEL","sandbox":{"ips":["::1","x"]}}`))
	f.Fuzz(func(t *testing.T, message []byte) {
		var log bytes.Buffer
		_, _ = exchange(t, ServerConfig{
			Logger: slog.New(slog.NewTextHandler(&log, nil)),
			Handler: handlerFunc(func(_ context.Context, s Sandbox) error {
				if s.PodName == "" || s.Netns != "" && !filepath.IsLocal("."+s.Netns) {
					t.Errorf("the handler got %+v", s)
				}
				return nil
			}),
		}, message, true)
		for line := range strings.Lines(log.String()) {
			if !strings.HasPrefix(line, "time=") {
				t.Errorf("a record broke out of its line: %q", line)
			}
		}
	})
}

func FuzzPluginInput(f *testing.F) {
	f.Add([]byte(`{"cniVersion":"1.0.0","prevResult":{"ips":[{"address":"10.0.0.2/24"}]}}`), "K8S_POD_NAME=web;K8S_POD_NAMESPACE=shop")
	f.Add([]byte(`{"cniVersion":"0.4.0","prevResult":{"ips":[null],"routes":[null]}}`), ";;=")
	f.Add([]byte(`{"cniVersion":"1.0.0","prevResult":{"ips":[null]}}`), "")
	f.Add([]byte(`{"cniVersion":"0.2.0","prevResult":{"cniVersion":"1.0.0"}}`), "IgnoreUnknown")
	f.Add([]byte(`{"cni.dev/attachments":[{"containerID":"c","ifname":"eth0"}],"agent_timeout":"1s"}`), "")
	f.Fuzz(func(t *testing.T, config []byte, args string) {
		in, err := parseInput(&skel.CmdArgs{StdinData: config, Args: args})
		if _, coded := errors.AsType[*types.Error](err); err != nil && !coded {
			t.Fatalf("%v has no CNI code", err)
		}
		if err == nil && (!json.Valid(in.result) || in.config.AgentTimeout <= 0) {
			t.Fatalf("accepted as %+v", in)
		}
	})
}
