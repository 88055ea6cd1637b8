package ztunnelapi

import (
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

func TestWireFormatIsIstios(t *testing.T) {
	for want, message := range map[string]proto.Message{
		"\x08\x01":           &zdspb.Hello{Version: zdspb.Hello_V1},
		"\x1a\x00":           snapshotEndRequest(),
		"\x0a\x00":           ackResponse(nil),
		"\x0a\x04\x0a\x02no": ackResponse(errors.New("no")),
		"\x12\x03\x12\x01u":  deleteRequest("u"),
		"\x2a\x03\x0a\x01u":  keepRequest("u"),
		"\x0a\x0e\x0a\x01u\x12\x09\x0a\x01p\x12\x01n\x1a\x01s": addRequest(Workload{"u", "p", "n", "s"}),
	} {
		if got, err := encode(message); err != nil || string(got) != want {
			t.Errorf("%v encodes as %q, %v; want %q", message, got, err, want)
		}
	}
}

func TestPodsOutliveTheAgent(t *testing.T) {
	path, netns := socketPath(t), newNetns(t)
	first := NewServer(ServerConfig{Path: path, Timeout: patience})
	stop := background(t, first.Run)
	p := startProxy(t, path, newTable())
	expect.NoError(t, first.Add(t.Context(), workload("stays"), netns))
	expect.NoError(t, first.Add(t.Context(), workload("goes"), netns))
	stop()
	expect.Eventually(t, "the proxy is unready", func() bool { return p.Ready() != nil })
	if len(p.uids()) != 2 {
		t.Fatalf("without an agent the proxy serves %v", p.uids())
	}

	second := NewServer(ServerConfig{Path: path, Timeout: patience})
	second.Keep("stays")
	background(t, second.Run)
	expect.Eventually(t, "the proxy is ready again", func() bool { return p.Ready() == nil })
	if !slices.Equal(p.uids(), []string{"stays"}) {
		t.Fatalf("the proxy serves %v", p.uids())
	}
}

func TestRefusedPodIsReportedAndRetried(t *testing.T) {
	s, path := startServer(t)
	p, netns := startProxy(t, path, newTable()), newNetns(t)
	p.refuse(errors.New("port 15001 is taken " + strings.Repeat("é", 2000)))
	for _, uid := range []string{"recovers", "deleted"} {
		refused, ok := errors.AsType[*RefusedError](s.Add(t.Context(), workload(uid), netns))
		if !ok || !strings.HasPrefix(refused.Reason, "port 15001 is taken") || s.Served(uid) == nil {
			t.Fatalf("Add returned %v", refused)
		}
	}
	if p.Ready() != nil || len(p.Failed()) != 2 {
		t.Fatalf("readiness %v, failed pods %v", p.Ready(), p.Failed())
	}
	expect.NoError(t, s.Delete(t.Context(), "deleted"))
	p.refuse(nil)
	expect.Eventually(t, "the retry succeeds", func() bool { return len(p.Failed()) == 0 })
	if !slices.Equal(p.uids(), []string{"recovers"}) {
		t.Fatalf("the proxy serves %v", p.uids())
	}
	expect.NoError(t, s.Add(t.Context(), workload("recovers"), netns))
	expect.Eventually(t, "only the table holds the namespace", func() bool { return copiesOf(t, netns) == 1 })
}

func TestMalformedRequestIsRefusedAndTheProxyReconnects(t *testing.T) {
	path, netns := socketPath(t), newNetns(t)
	listener, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: path})
	expect.NoError(t, err)
	defer listener.Close()
	h := newTable()
	background(t, NewClient(ClientConfig{Path: path, Handler: h}).Run)

	add, _ := encode(addRequest(workload("a")))
	for name, bad := range map[string]struct {
		packet string
		files  int
	}{
		"not protobuf":           {"\xff\xff\xff", 1},
		"unknown request":        {"\x22\x00", 0},
		"oversized":              {strings.Repeat("\x1a\x00", maxReceive), 1},
		"add with no descriptor": {string(add), 0},
		"add with two":           {string(add), 2},
		"add with too many":      {string(add), 20},
		"add that names no pod":  {"\x0a\x03\x0a\x01u", 1},
		"delete with one":        {"\x12\x03\x12\x01u", 1},
		"second snapshot":        {"\x1a\x00", 0},
	} {
		conn, err := listener.AcceptUnix()
		expect.NoError(t, err)
		agent := newRawPeer(t, conn)
		expect.NoError(t, (&Server{config: ServerConfig{Timeout: patience}}).readHello(agent.receiver, &zdspb.Hello{}))
		agent.send(snapshotEndRequest())
		if r := readReply(agent.receiver); r != (reply{}) {
			t.Fatalf("before %s: %+v", name, r)
		}
		var rights []byte
		if bad.files > 0 {
			rights = unix.UnixRights(slices.Repeat([]int{int(netns.Fd())}, bad.files)...)
		}
		_, _, err = conn.WriteMsgUnix([]byte(bad.packet), rights, nil)
		expect.NoError(t, err)
		if r := readReply(agent.receiver); r.err != nil || r.refusal == "" {
			t.Errorf("%s: the reply is %+v", name, r)
		}
		agent.expectClosed()
		if len(h.uids()) != 0 || copiesOf(t, netns) != 0 {
			t.Errorf("%s: the proxy serves %v and holds %d descriptors", name, h.uids(), copiesOf(t, netns))
		}
	}
}

func packetPair(t *testing.T) (a, b *net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	expect.NoError(t, err)
	var conns [2]*net.UnixConn
	for i, fd := range fds {
		f := os.NewFile(uintptr(fd), "pair")
		conn, err := net.FileConn(f)
		expect.NoError(t, errors.Join(err, f.Close()))
		conns[i] = conn.(*net.UnixConn)
	}
	return conns[0], conns[1]
}

// FuzzRequests checks that the client answers any packet, and keeps no descriptor.
func FuzzRequests(f *testing.F) {
	for _, seed := range []proto.Message{addRequest(workload("a")), keepRequest("a"), deleteRequest("a"), snapshotEndRequest()} {
		data, _ := encode(seed)
		f.Add(data, true)
		f.Add(data, false)
		f.Add(data[:len(data)-1], true)
	}
	f.Fuzz(func(t *testing.T, packet []byte, withFile bool) {
		if len(packet) == 0 || len(packet) > 2*maxReceive {
			return
		}
		netns := newNetns(t)
		ours, theirs := packetPair(t)
		agent := newRawPeer(t, ours)
		var rights []byte
		if withFile {
			rights = unix.UnixRights(int(netns.Fd()))
		}
		_, _, err := ours.WriteMsgUnix(packet, rights, nil)
		expect.NoError(t, errors.Join(err, ours.CloseWrite()))

		follower := newFollower(NewClient(ClientConfig{Handler: newTable()}))
		_ = follower.follow(theirs)
		follower.abandonRetries()
		theirs.Close()
		_, err = agent.receive(&zdspb.Hello{})
		expect.NoError(t, errors.Join(err, readReply(agent.receiver).err))
		if n := copiesOf(t, netns); n != 0 {
			t.Fatalf("%d descriptors leaked", n)
		}
	})
}

// FuzzReplies checks that only a real, empty acknowledgement makes a pod served.
func FuzzReplies(f *testing.F) {
	f.Add([]byte("\x08\x01"), []byte("\x0a\x00"))
	f.Add([]byte("\x08\x01"), []byte("\x0a\x04\x0a\x02no"))
	f.Add([]byte("\x08\x01"), []byte("\x12\x00"))
	f.Add([]byte("\x08"), []byte("\x0a\x00"))
	f.Fuzz(func(t *testing.T, hello, ack []byte) {
		if len(hello)+len(ack) > 2*maxReceive {
			return
		}
		s := NewServer(ServerConfig{Timeout: patience})
		_ = s.Add(t.Context(), workload("a"), newNetns(t))
		defer s.forget("a")
		ours, theirs := packetPair(t)
		proxy, done := newRawPeer(t, ours), make(chan struct{})
		go func() {
			s.serve(t.Context(), theirs)
			theirs.Close()
			close(done)
		}()
		_, _ = ours.Write(hello)
		served := false
		if files, err := proxy.receive(&zdspb.Request{}); err == nil {
			rawfd.CloseAll(files)
			_, _ = ours.Write(ack)
			_, _ = proxy.receive(&zdspb.Request{})
			served = s.Served("a") == nil
		}
		ours.Close()
		<-done
		var response zdspb.Response
		if served && (proto.Unmarshal(ack, &response) != nil || response.GetAck() == nil || response.GetAck().Error != "") {
			t.Fatalf("%q counted as success", ack)
		}
	})
}
