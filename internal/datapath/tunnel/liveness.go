package tunnel

import (
	"errors"
	"time"

	"golang.org/x/net/http2"
)

// ErrSilent is why a tunnel whose peer was given up has closed.
var ErrSilent = errors.New("the peer does not answer pings")

// armTimer looks at the tunnel often enough to keep each time-out within a
// half of its value, so that traffic never has to move a timer.
func (t *Tunnel) armTimer() {
	c := t.config
	t.w.Start(&t.timer, min(c.PingInterval, c.PingTimeout, c.IdleTimeout, c.SettingsTimeout)/2)
}

func (t *Tunnel) tick() {
	c, now := t.config, t.w.Now()
	silence := now - t.heard
	switch {
	case !t.SettingsAcked && now-t.born > c.SettingsTimeout:
		c.Account.reached(LimitHandshakeTime)
		t.fail(&protocolError{http2.ErrCodeSettingsTimeout, "no reply to SETTINGS"})
		return
	case t.ending && now-t.used > c.PingTimeout && (t.sock.undelivered() == 0 || t.givenUp(silence)):
		t.Close(nil)
		return
	case t.pinged && silence > c.PingInterval+c.PingTimeout:
		if !t.silent {
			t.silent = true
			c.Account.reached(LimitPingTime)
		}
		if t.givenUp(silence) {
			t.Close(ErrSilent)
			return
		}
	case t.ending:
	case len(t.streams) == 0 && now-t.used > c.IdleTimeout && !t.Draining:
		c.Account.reached(LimitIdleTime)
		t.used = now
		t.Drain()
	case t.Draining && len(t.streams) == 0 && now-t.used > c.PingTimeout:
		t.end()
	case t.Draining && !t.GoneAway && now-t.drained > c.PingTimeout:
		t.goAway() // the peer must not keep the tunnel in use by ignoring the ping
	case silence > c.PingInterval && !t.pinged:
		// The peer gets its full time even if this process was held up.
		t.pinged, t.heard = true, now-c.PingInterval
		t.sendPing(false, [8]byte{})
	}
	t.armTimer()
}

// givenUp decides about a peer that does not answer. Silence alone may be a
// partition, which plain TCP would outlast.
func (t *Tunnel) givenUp(silence time.Duration) bool {
	c := t.config
	if silence > c.DeadTimeout {
		c.Account.reached(LimitDeadTime)
		return true
	}
	return c.PeerGone != nil && c.PeerGone(t.owner)
}

// charge counts a frame that costs us work and carries nothing.
func (t *Tunnel) charge() error {
	burst, now := t.config.ControlBurst, t.w.Now()
	if earned := int((now - t.refilled) / (10 * time.Second / time.Duration(burst))); earned > 0 {
		t.allowance, t.refilled = t.allowance+earned, now
	}
	t.allowance = min(t.allowance, burst) - 1
	if t.allowance < 0 {
		t.config.Account.reached(LimitControlFrames)
		return &protocolError{http2.ErrCodeEnhanceYourCalm, "too many frames that carry nothing"}
	}
	return nil
}
