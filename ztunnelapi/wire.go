package ztunnelapi

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
	"github.com/ambientd/ambientd/ztunnelapi/internal/zdspb"
)

// DefaultSocket is where ztunnel looks for its agent.
const DefaultSocket = "/var/run/ztunnel/ztunnel.sock"

const (
	network = "unixpacket"
	// maxSend is the buffer that ztunnel and istio-cni read into.
	maxSend = 1024
	// maxReceive is larger, since ztunnel does not shorten its error texts.
	maxReceive = 8192
	// maxFiles leaves room to see that a packet had too many.
	maxFiles = 4
)

// errMalformed marks a packet that arrived but breaks the protocol.
var errMalformed = errors.New("malformed packet")

// Workload names a pod. A proxy finds the pod's record in the mesh by Name,
// Namespace and ServiceAccount together; UID is only a key.
type Workload struct {
	UID            string
	Name           string
	Namespace      string
	ServiceAccount string
}

func addRequest(w Workload) *zdspb.Request {
	return &zdspb.Request{Payload: &zdspb.Request_Add{Add: &zdspb.Add{
		Uid: w.UID,
		Pod: &zdspb.Pod{Name: w.Name, Namespace: w.Namespace, ServiceAccount: w.ServiceAccount},
	}}}
}

func deleteRequest(uid string) *zdspb.Request {
	return &zdspb.Request{Payload: &zdspb.Request_Delete{Delete: &zdspb.Delete{Uid: uid}}}
}

func keepRequest(uid string) *zdspb.Request {
	return &zdspb.Request{Payload: &zdspb.Request_Keep{Keep: &zdspb.Keep{Uid: uid}}}
}

func snapshotEndRequest() *zdspb.Request {
	return &zdspb.Request{Payload: &zdspb.Request_SnapshotEnd{SnapshotEnd: &zdspb.SnapshotEnd{}}}
}

func ackResponse(err error) *zdspb.Response {
	var text string
	if err != nil {
		const room = maxSend - 16
		text = err.Error()
		text = cmp.Or(strings.ToValidUTF8(text[:min(len(text), room)], ""), "failed")
	}
	_, denied := errors.AsType[denialError](err)
	return &zdspb.Response{Payload: &zdspb.Response_Ack{Ack: &zdspb.Ack{Error: text, Denied: denied}}}
}

func encode(m proto.Message) ([]byte, error) {
	data, err := proto.Marshal(m)
	if err == nil && len(data) > maxSend {
		return nil, fmt.Errorf("the message has %d bytes, and ZDS allows %d", len(data), maxSend)
	}
	return data, err
}

// send writes one packet, with file attached unless it is nil.
func send(conn *net.UnixConn, m proto.Message, file *os.File) error {
	data, err := encode(m)
	if err != nil {
		return err
	}
	if file == nil {
		return rawfd.Send(conn, data)
	}
	return rawfd.Send(conn, data, int(file.Fd()))
}

// receiver reads the packets of one connection.
type receiver struct {
	conn *net.UnixConn
	data [maxReceive]byte
}

// receive decodes one packet into m. The caller owns the descriptors that came
// with it; on error there are none.
func (r *receiver) receive(m proto.Message) ([]int, error) {
	n, fds, err := rawfd.Receive(r.conn, r.data[:], maxFiles)
	switch {
	case errors.Is(err, rawfd.ErrTooLong):
		return nil, fmt.Errorf("%w: longer than %d bytes", errMalformed, maxReceive)
	case errors.Is(err, rawfd.ErrLost):
		return nil, fmt.Errorf("%w: its %w", errMalformed, err)
	case errors.Is(err, io.EOF):
		return nil, io.EOF
	case err != nil:
		return nil, err
	}
	if err := proto.Unmarshal(r.data[:n], m); err != nil {
		rawfd.CloseAll(fds)
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	}
	return fds, nil
}

func duplicate(netns interface{ Fd() uintptr }) (*os.File, error) {
	dup, err := unix.FcntlInt(netns.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicating the namespace's descriptor: %w", err)
	}
	return os.NewFile(uintptr(dup), "netns"), nil
}
