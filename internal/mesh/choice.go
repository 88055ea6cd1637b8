package mesh

import (
	"math/rand/v2"
	"slices"
)

// weights holds the running totals of positive weights.
type weights []uint64

func (w weights) add(weight uint32) weights { return append(w, w.before(len(w))+uint64(weight)) }

func (w weights) before(i int) uint64 {
	if i == 0 {
		return 0
	}
	return w[i-1]
}

// odometer walks through every combination of a decision's choices, by
// replaying the decision. The nil odometer chooses at random instead.
type odometer struct {
	digits []digit
	next   int
	share  float64 // the probability of the choices made in this replay
}

type digit struct{ value, limit int }

func (o *odometer) choose(w weights) int {
	total := w[len(w)-1]
	if o == nil {
		i, _ := slices.BinarySearch(w, rand.Uint64N(total)+1)
		return i
	}
	if o.next == len(o.digits) {
		o.digits = append(o.digits, digit{limit: len(w)})
	}
	i := o.digits[o.next].value
	o.next++
	o.share *= float64(w[i]-w.before(i)) / float64(total)
	return i
}

// advance moves to the next combination, and reports whether there is one.
func (o *odometer) advance() bool {
	o.next, o.share = 0, 1
	for ; len(o.digits) > 0; o.digits = o.digits[:len(o.digits)-1] {
		last := &o.digits[len(o.digits)-1]
		last.value++
		if last.value < last.limit {
			return true
		}
	}
	return false
}
