package loop

import (
	"math"
	"sync/atomic"
	"time"
)

const (
	// loadPeriod is the span over which Load is measured.
	loadPeriod = 100 * time.Millisecond
	busyLoad   = 0.9
)

type meter struct {
	periodStart, worked time.Duration

	load atomic.Uint64 // the bits of a float64
	// validUntil is there because a loop that sleeps measures nothing.
	validUntil atomic.Int64
}

func (l *Loop) measure() {
	m, end := &l.meter, time.Since(l.epoch)
	m.worked += end - l.now
	span := end - m.periodStart
	if span < loadPeriod {
		return
	}
	m.load.Store(math.Float64bits(float64(m.worked) / float64(span)))
	m.validUntil.Store(int64(end + 2*loadPeriod))
	m.periodStart, m.worked = end, 0
	if l.AfterPeriod != nil {
		l.AfterPeriod()
	}
}

// Load returns the share of its time, from 0 to 1, that the loop has lately spent on callbacks.
func (l *Loop) Load() float64 {
	if int64(time.Since(l.epoch)) >= l.meter.validUntil.Load() {
		return 0
	}
	return math.Float64frombits(l.meter.load.Load())
}

// Busy reports whether the loop has lately had next to no time to spare.
func (l *Loop) Busy() bool { return l.Load() > busyLoad }
