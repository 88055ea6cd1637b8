package nft

import (
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

func TestMain(m *testing.M) { nstest.Main(m) }

var wholeTable = Table{ID: testTable, Chains: []Chain{{Name: "next"}, {Name: "c", Rules: []Rule{testRule[1:]}}}}

func dial(t *testing.T, ns *netns.NS) *Conn {
	conn, err := Dial(ns)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func writeWholeTable(t *testing.T, conn *Conn) {
	var b Batch
	b.Repair(Difference{Reason: "it is new", Fresh: true, want: wholeTable})
	expect.NoError(t, conn.Commit(&b))
}

func TestChainsFromBeforeATransactionMakeNoDifference(t *testing.T) {
	conn := dial(t, nstest.New(t))
	stale, err := conn.Chains(testTable.Family)
	expect.NoError(t, err)
	writeWholeTable(t, conn)
	if d, err := conn.Compare(wholeTable, stale); err != nil || d.Reason != "" {
		t.Errorf("got %q, %v, want no difference", d.Reason, err)
	}
}

func TestATableDeletedWhileItIsReadIsWholeOrMissing(t *testing.T) {
	ns := nstest.New(t)
	reader, writer := dial(t, ns), dial(t, ns)
	for range 100 {
		writeWholeTable(t, writer)
		var deleting errgroup.Group
		deleting.Go(func() error {
			var b Batch
			b.DeleteTable(testTable)
			return writer.Commit(&b)
		})
		var d Difference
		for d.Reason == "" {
			chains, err := reader.Chains(testTable.Family)
			expect.NoError(t, err)
			d, err = reader.Compare(wholeTable, chains)
			expect.NoError(t, err)
		}
		expect.NoError(t, deleting.Wait())
		if !d.Missing {
			t.Fatalf("the table was never in this state: %s", d.Reason)
		}
	}
}
