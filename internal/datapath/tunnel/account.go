package tunnel

import (
	"errors"
	"sync/atomic"
)

// DefaultMaxBuffered is the limit of an Account whose owner names none.
const DefaultMaxBuffered = 256 << 20

// ErrStalled is why a connection was reset to keep a Budget.
var ErrStalled = errors.New("the connection was stalled while the limit of buffered bytes was passed")

// usage is what some sockets cost, in this process and in the kernel.
type usage struct {
	held atomic.Int64 // bytes that wait now
	lent atomic.Int64 // bytes that may come to wait, beyond each socket's minimum
}

// Buffered returns how many bytes wait for slow readers.
func (u *usage) Buffered() int64 { return u.held.Load() }

// offer returns the most that one socket, which has a loan of own already, may
// borrow from pool. It falls with the square of what is free, so a few sockets
// get all that they can use, and hundreds that stall still leave some.
func (u *usage) offer(pool int64, own int32) int {
	const firstShare = 16
	free := float64(pool - u.lent.Load() + int64(own))
	if free <= 0 {
		return 0
	}
	return int(min(free*free/float64(pool)/firstShare, 1<<30))
}

// Budget bounds what several Accounts hold together.
type Budget struct {
	// MaxBuffered is how many bytes may wait. Half of it is lent out. If the
	// sockets' minimums pass it all the same, stalled connections are reset.
	MaxBuffered int64

	usage
	holders atomic.Int64 // accounts that hold something
}

// Account is shared by all that one tenant has on any worker, so that a greedy
// tenant slows down only itself.
type Account struct {
	// MaxBuffered is how many bytes may wait for slow readers. Half of it is lent
	// out. Each socket has its minimum even beyond it, so none is ever stopped.
	MaxBuffered int64
	// Budget is optional.
	Budget *Budget
	// OnLimit, if set, is called on a worker's loop whenever a limit is reached.
	OnLimit func(Limit)

	usage
}

func (a *Account) add(held, lent int64) {
	now := a.held.Add(held)
	a.lent.Add(lent)
	b := a.Budget
	if b == nil {
		return
	}
	b.held.Add(held)
	b.lent.Add(lent)
	if held != 0 && now == held {
		b.holders.Add(1)
	} else if held != 0 && now == 0 {
		b.holders.Add(-1)
	}
}

// share returns the most that one socket may borrow. One account gets at most
// half of what its Budget lends.
func (a *Account) share(own int32) int {
	b := a.Budget
	if b == nil {
		return a.offer(a.MaxBuffered/2, own)
	}
	return min(a.offer(min(a.MaxBuffered/2, b.MaxBuffered/4), own), b.offer(b.MaxBuffered/2, own))
}

func (a *Account) full() bool { return a.Buffered() > a.MaxBuffered }

// crowded reports whether a quarter of either limit is held.
func (a *Account) crowded() bool {
	return a.Buffered() > a.MaxBuffered/4 || a.Budget != nil && a.Budget.Buffered() > a.Budget.MaxBuffered/4
}

// overBudget reports whether the Budget is passed, and the account holds at least an even part of it.
func (a *Account) overBudget() bool {
	b := a.Budget
	return b != nil && b.Buffered() > b.MaxBuffered && a.Buffered() >= b.Buffered()/max(b.holders.Load(), 1)
}

// Overdrawn reports whether connections stall faster than they are reset. The
// tenant should then get no new one.
func (a *Account) Overdrawn() bool {
	return a.overBudget() && a.Budget.Buffered()-a.Budget.MaxBuffered > a.Budget.MaxBuffered/8
}

func (a *Account) reached(limit Limit) {
	if a.OnLimit != nil {
		a.OnLimit(limit)
	}
}
