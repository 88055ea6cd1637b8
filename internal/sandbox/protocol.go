package sandbox

// A connection to the supervisor carries one request:
//
//  1. The client sends a request, with stdio attached if it starts a program.
//  2. The supervisor sends a reply, with the descriptor attached if it made a socket.
//  3. For a program, the client may then send signals as further requests, and
//     a second reply gives the exit status.
//
// Closing the connection cancels the request and kills the program.

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"syscall"

	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

const (
	socketName = "supervisor.sock"
	maxMessage = 16 << 20
	maxFiles   = 3
)

// request has exactly one of its operations set.
type request struct {
	Target string `json:",omitempty"`

	Info    bool            `json:",omitempty"`
	Sync    bool            `json:",omitempty"`
	Tap     bool            `json:",omitempty"`
	Down    bool            `json:",omitempty"`
	Socket  *socketRequest  `json:",omitempty"`
	Exec    *execRequest    `json:",omitempty"`
	Signal  syscall.Signal  `json:",omitempty"`
	Restart *restartRequest `json:",omitempty"`
}

type socketRequest struct{ Domain, Type int }

// execRequest holds bytes because JSON would alter text that is not UTF-8.
type execRequest struct {
	Path, Dir []byte
	Args, Env [][]byte
}

type restartRequest struct {
	Part Part
	RestartOptions
}

type reply struct {
	Error    string `json:",omitempty"`
	Progress string `json:",omitempty"`
	Info     *Info  `json:",omitempty"`
	PID      int    `json:",omitempty"`
	Status   int    `json:",omitempty"`
}

func send[M request | reply](conn *net.UnixConn, message M, fds ...int) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if err := rawfd.Send(conn, binary.BigEndian.AppendUint32(nil, uint32(len(body))), fds...); err != nil {
		return err
	}
	_, err = conn.Write(body)
	return err
}

// receive reads one message. The caller owns the descriptors.
func receive[M request | reply](conn *net.UnixConn) (message M, fds []int, err error) {
	var header [4]byte
	n, fds, err := rawfd.Receive(conn, header[:], maxFiles)
	if err == nil {
		_, err = io.ReadFull(conn, header[n:])
	}
	if size := binary.BigEndian.Uint32(header[:]); size > maxMessage {
		err = fmt.Errorf("a message of %d bytes is over the limit of %d", size, maxMessage)
	} else if err == nil {
		err = json.NewDecoder(io.LimitReader(conn, int64(size))).Decode(&message)
	}
	if err != nil {
		rawfd.CloseAll(fds)
		return message, nil, err
	}
	return message, fds, nil
}

// socketAddr names the supervisor's socket through the open state directory,
// whose own name may be too long for a socket address.
func socketAddr(stateDir uintptr) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: filepath.Join(fmt.Sprintf("/proc/self/fd/%d", stateDir), socketName)}
}

func convert[To, From string | []byte](in []From) []To {
	out := make([]To, len(in))
	for i, s := range in {
		out[i] = To(s)
	}
	return out
}
