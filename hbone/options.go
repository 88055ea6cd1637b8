package hbone

import (
	"cmp"
	"fmt"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
)

// Options are the limits of a Dialer or a Server. Zero stands for the default.
type Options struct {
	// MaxStreams is the most streams on one tunnel. The default is 200.
	MaxStreams int
	// MaxBufferedBytes is how much received data may wait for slow readers. Towards
	// it, the streams' windows shrink, down to 16 KiB each. The default is 256 MiB.
	MaxBufferedBytes int64
	// HandshakeTimeout bounds connecting, TLS, and the start of HTTP/2. The
	// default is 10 seconds.
	HandshakeTimeout time.Duration
	// A peer that has been silent for PingInterval (10 seconds) is pinged, and
	// given up after PingTimeout (20 seconds) more.
	PingInterval, PingTimeout time.Duration
	// IdleTimeout closes a tunnel without streams. The default is an hour.
	IdleTimeout time.Duration
}

func (o Options) config() (*tunnel.Config, error) {
	limits := tunnel.DefaultLimits()
	limits.MaxStreams = cmp.Or(o.MaxStreams, limits.MaxStreams)
	limits.SettingsTimeout = cmp.Or(o.HandshakeTimeout, limits.SettingsTimeout)
	limits.PingInterval = cmp.Or(o.PingInterval, limits.PingInterval)
	limits.PingTimeout = cmp.Or(o.PingTimeout, limits.PingTimeout)
	limits.IdleTimeout = cmp.Or(o.IdleTimeout, limits.IdleTimeout)
	if err := limits.Check(); err != nil {
		return nil, fmt.Errorf("hbone options: %w", err)
	}
	account := &tunnel.Account{MaxBuffered: cmp.Or(o.MaxBufferedBytes, tunnel.DefaultMaxBuffered)}
	return &tunnel.Config{Limits: limits, Account: account}, nil
}
