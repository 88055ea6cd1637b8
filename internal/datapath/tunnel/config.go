package tunnel

import (
	"errors"
	"fmt"
	"time"
)

// Limits bounds what one tunnel may cost.
type Limits struct {
	// MaxStreams is the most streams at once. A server advertises it.
	MaxStreams int
	// MaxStreamWindow is the most that a stream's receive window grows to.
	MaxStreamWindow int
	// ConnWindow is the tunnel's receive window.
	ConnWindow int
	// MaxFrameSize is the longest DATA frame that the peer may send.
	MaxFrameSize int
	// MaxHeaderBytes bounds a header list, and every frame other than DATA.
	MaxHeaderBytes int
	// ControlBurst is how many frames that carry nothing the peer may send in
	// a row. A tenth of it comes back each second, and one with each frame
	// that does carry something.
	ControlBurst int
	// SettingsTimeout bounds the wait for the peer to acknowledge our SETTINGS.
	SettingsTimeout time.Duration
	// A peer that has been silent for PingInterval is pinged. After PingTimeout
	// more its tunnel takes no new stream until the peer is heard again.
	PingInterval, PingTimeout time.Duration
	// DeadTimeout is the silence after which such a tunnel is closed. With 0 that is at once.
	DeadTimeout time.Duration
	// IdleTimeout closes a tunnel that has had no stream for so long.
	IdleTimeout time.Duration
}

// DefaultLimits suit Istio's peers, whose clients assume 100 streams.
func DefaultLimits() Limits {
	return Limits{
		MaxStreams:      200,
		MaxStreamWindow: 4 << 20,
		ConnWindow:      16 << 20,
		MaxFrameSize:    1 << 20,
		MaxHeaderBytes:  64 << 10,
		ControlBurst:    1000,
		SettingsTimeout: 10 * time.Second,
		PingInterval:    10 * time.Second,
		PingTimeout:     20 * time.Second,
		IdleTimeout:     time.Hour,
	}
}

// Check returns an error that names each limit that is out of range.
func (l Limits) Check() error {
	within := func(name string, value, low, high int) error {
		if value < low || value > high {
			return fmt.Errorf("%s is %d, but must be from %d to %d", name, value, low, high)
		}
		return nil
	}
	var timeouts error
	if min(l.SettingsTimeout, l.PingInterval, l.PingTimeout, l.IdleTimeout) <= 0 {
		timeouts = errors.New("time-outs and intervals must be above zero")
	}
	return errors.Join(
		within("the stream limit", l.MaxStreams, 1, 10000),
		within("the stream window", l.MaxStreamWindow, defaultWindow, 1<<30),
		within("the connection window", l.ConnWindow, defaultWindow, 1<<30),
		within("the frame size", l.MaxFrameSize, 1<<14, 1<<24-1),
		within("the header limit", l.MaxHeaderBytes, 1<<14, 1<<20),
		within("the control frame burst", l.ControlBurst, 10, 1<<20),
		timeouts,
	)
}

// Limit names a bound that was reached.
type Limit string

// The limits that Account.OnLimit is told of.
const (
	LimitStreams       Limit = "streams"
	LimitHeaderSize    Limit = "header_size"
	LimitBufferedBytes Limit = "buffered_bytes"
	LimitTotalBytes    Limit = "total_buffered_bytes"
	LimitControlFrames Limit = "control_frames"
	LimitUnsentFrames  Limit = "unsent_frames"
	LimitHandshakeTime Limit = "handshake_timeout"
	LimitPingTime      Limit = "ping_timeout"
	LimitDeadTime      Limit = "dead_timeout"
	LimitIdleTime      Limit = "idle_timeout"
)
