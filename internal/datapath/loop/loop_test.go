package loop

import (
	"context"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func start(t *testing.T) (l *Loop, stop func()) {
	l, err := New()
	if err != nil {
		t.Fatal(err)
	}
	l.HoldProcessor = true
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := l.Run(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	t.Cleanup(stop)
	return l, stop
}

func TestTimersFireInOrderUnlessStopped(t *testing.T) {
	l, _ := start(t)
	fired := make(chan int, 4)
	l.Call(func() {
		var timers [4]Timer
		for i := range timers {
			timers[i].Fire = func() { fired <- i }
			l.Start(&timers[i], time.Duration(i+1)*time.Millisecond)
		}
		l.Stop(&timers[1])
		l.Start(&timers[0], 10*time.Millisecond)
	})
	if got := []int{<-fired, <-fired, <-fired}; !slices.Equal(got, []int{2, 3, 0}) {
		t.Errorf("fired %v", got)
	}
}

type handler func()

func (h handler) Ready(uint32) { h() }

func TestAnUnwatchedDescriptorGetsNoEventFromTheSameRound(t *testing.T) {
	l, _ := start(t)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	calls := make(chan struct{}, 2)
	l.Call(func() {
		for _, fd := range pair {
			t.Cleanup(func() { unix.Close(fd) })
			if err := l.Watch(fd, handler(func() { l.Unwatch(pair[0]); l.Unwatch(pair[1]); calls <- struct{}{} })); err != nil {
				t.Error(err)
			}
		}
	})
	<-calls
	l.Call(func() {})
	if len(calls) > 0 {
		t.Error("the second descriptor was reported too")
	}
}

func TestWhatIsPostedRunsOrIsRefused(t *testing.T) {
	l, stop := start(t)
	go stop()
	ran, accepted := 0, 0
	for l.Post(func() { ran++ }) {
		accepted++
	}
	stop()
	if ran != accepted {
		t.Errorf("%d of %d functions ran", ran, accepted)
	}
}

func TestALoopSleepsAgainIfAnExpectedAnswerDoesNotCome(t *testing.T) {
	l, _ := start(t)
	fired := make(chan bool)
	l.Call(func() {
		l.ExpectAnswer()
		l.Start(&Timer{Fire: func() { fired <- l.answerDue }}, 10*time.Millisecond)
	})
	if <-fired {
		t.Error("it still expects the answer")
	}
}
