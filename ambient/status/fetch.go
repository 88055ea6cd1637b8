package status

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"time"
)

// DefaultSocket is where an agent serves its report. Only root may connect.
const DefaultSocket = "/var/run/ambientd/status.sock"

// Fetch reads the report from an agent's status socket. The agent writes one
// JSON document to each connection and closes it.
func Fetch(ctx context.Context, socket string) (*Node, error) {
	conn, err := (&net.Dialer{}).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, fmt.Errorf("reach the agent: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	var node Node
	if err := json.NewDecoder(conn).Decode(&node); err != nil {
		return nil, fmt.Errorf("read the agent's report from %s: %w", socket, err)
	}
	return &node, nil
}
