package loop

import (
	"container/heap"
	"time"
)

// Timer calls Fire on a loop. The zero value is a stopped timer.
type Timer struct {
	Fire  func()
	when  time.Duration
	place int // its index in the heap plus one, or 0 while stopped
}

// Start makes t fire once, d from now, in place of any earlier setting.
func (l *Loop) Start(t *Timer, d time.Duration) {
	t.when = l.now + max(d, 1)
	if t.place > 0 {
		heap.Fix(&l.timers, t.place-1)
	} else {
		heap.Push(&l.timers, t)
	}
}

// After calls f once, d from now. The call cannot be stopped.
func (l *Loop) After(d time.Duration, f func()) { l.Start(&Timer{Fire: f}, d) }

// Stop keeps t from firing.
func (l *Loop) Stop(t *Timer) {
	if t.place > 0 {
		heap.Remove(&l.timers, t.place-1)
	}
}

func (l *Loop) fireTimers() {
	for len(l.timers) > 0 && l.timers[0].when <= l.now {
		heap.Pop(&l.timers).(*Timer).Fire()
	}
}

type timers []*Timer

func (h timers) Len() int           { return len(h) }
func (h timers) Less(i, j int) bool { return h[i].when < h[j].when }

func (h timers) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timers) Push(x any) {
	t := x.(*Timer)
	*h = append(*h, t)
	t.place = len(*h)
}

func (h *timers) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	t.place = 0
	return t
}
