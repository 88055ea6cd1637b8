package handover

import (
	"errors"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestASuccessorHearsFromAPredecessorThatHasNothingToOfferYet(t *testing.T) {
	a, b := connected(t)
	heard, taken := 0, make(chan error, 1)
	go func() {
		taken <- (&Predecessor{conn: b}).Take(t.Context(), func(*Parcel) (func(), error) {
			heard++
			return nil, errors.New("the first revision declines a parcel without a pod")
		})
	}()
	_, err := receive(a, kindBegin)
	expect.NoError(t, err)
	successor := &Successor{conn: a, offered: time.Now().Add(-heartbeat)}
	expect.NoError(t, errors.Join(successor.KeepWaiting(), successor.KeepWaiting(), send(a, message{kind: kindDone})))
	expect.NoError(t, <-taken)
	expect.Equal(t, "parcels", heard, 1)
}
