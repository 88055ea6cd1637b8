package env

import (
	"math"
	"time"
)

// Limits bound what a pod or a peer can make the proxy spend.
type Limits struct {
	// Descriptors is 0 for all that the kernel allows.
	Descriptors int
	// TotalBufferedBytes is 0 for a part of the memory that the proxy may use.
	TotalBufferedBytes int
	// These are for each pod.
	Connections, Handshakes, HeldSYNs, BufferedBytes int
	// These are for each tunnel.
	Streams, HeaderBytes, ControlBurst int
	// ConnectAttempts is how many endpoints one connection may try.
	ConnectAttempts int

	ConnectTimeout, HandshakeTimeout       time.Duration
	PingInterval, PingTimeout, DeadTimeout time.Duration
	// IdleTimeout is for inbound tunnels.
	IdleTimeout time.Duration
}

func (r *reader) limits() Limits {
	const shortest = 10 * time.Millisecond
	return Limits{
		Descriptors:        r.number("MAX_DESCRIPTORS", 0, 64, math.MaxInt32),
		Connections:        r.number("MAX_CONNECTIONS_PER_POD", 50000, 1, math.MaxInt32),
		Handshakes:         r.number("MAX_HANDSHAKES_PER_POD", 1024, 1, math.MaxInt32),
		HeldSYNs:           r.number("MAX_HELD_SYNS_PER_POD", 4096, 0, 1<<16),
		BufferedBytes:      r.number("MAX_BUFFERED_BYTES_PER_POD", 256<<20, 1<<16, math.MaxInt),
		TotalBufferedBytes: r.number("MAX_BUFFERED_BYTES", 0, 1<<20, math.MaxInt),
		Streams:            r.number("HTTP2_MAX_STREAMS", 200, 1, 10000),
		HeaderBytes:        r.number("HTTP2_MAX_HEADER_BYTES", 64<<10, 1<<14, 1<<20),
		ControlBurst:       r.number("HTTP2_CONTROL_FRAME_BURST", 1000, 10, 1<<20),
		ConnectAttempts:    r.number("CONNECT_ATTEMPTS", 3, 1, 100),
		ConnectTimeout:     r.duration("CONNECT_TIMEOUT", 10*time.Second, shortest),
		HandshakeTimeout:   r.duration("HANDSHAKE_TIMEOUT", 10*time.Second, shortest),
		PingInterval:       r.duration("HTTP2_PING_INTERVAL", 10*time.Second, shortest),
		PingTimeout:        r.duration("HTTP2_PING_TIMEOUT", 20*time.Second, shortest),
		DeadTimeout:        r.duration("HTTP2_DEAD_TIMEOUT", 15*time.Minute, shortest),
		IdleTimeout:        r.duration("HTTP2_IDLE_TIMEOUT", time.Hour, shortest),
	}
}
