package live

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"strconv"
)

const (
	maxLogLines = 2000
	maxLogBytes = 512 << 10
)

// Log returns the end of an instance's log, whether or not it runs. With
// previous, it is that of the container before the last restart.
func (m *Mesh) Log(ctx context.Context, in Instance, previous bool) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	text, err := m.Access.Log(ctx, in, previous)
	return lastLines(text), err
}

// lastLines keeps whole lines within both limits.
func lastLines(text []byte) []byte {
	for lines := bytes.Count(text, []byte("\n")); lines > maxLogLines || len(text) > maxLogBytes; lines-- {
		_, text, _ = bytes.Cut(text, []byte("\n"))
	}
	return text
}

func (a clusterAccess) Log(ctx context.Context, in Instance, previous bool) ([]byte, error) {
	// limitBytes drops the newest lines, so it is only a guard against huge ones.
	return a.podRequest(in, "log").Param("container", in.container().Name).Param("previous", strconv.FormatBool(previous)).
		Param("tailLines", strconv.Itoa(maxLogLines)).Param("limitBytes", strconv.Itoa(16*maxLogBytes)).Do(ctx).Raw()
}

// One file holds every run of a part, so there is no previous one.
func (a sandboxAccess) Log(ctx context.Context, in Instance, _ bool) ([]byte, error) {
	info, err := a.sb.Info(ctx)
	if err != nil {
		return nil, err
	}
	node, _ := info.Node(in.Node)
	file, err := os.Open(map[Part]string{Agent: node.Agent.Log, Proxy: node.Proxy.Log, Control: info.Control.Log}[in.Part])
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, seekErr := file.Seek(0, io.SeekEnd)
	// The extra byte makes lastLines drop the line that is cut.
	text, err := io.ReadAll(io.NewSectionReader(file, max(size-maxLogBytes-1, 0), maxLogBytes+1))
	return text, errors.Join(seekErr, err)
}
