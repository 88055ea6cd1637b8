package redirect

import (
	"net/netip"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

func TestASettledHostIsNotReadAgainUntilSomethingChanges(t *testing.T) {
	ns, reads := nstest.New(t), 0
	// Every reading of the sets asks for the ports.
	config := HostConfig{ProbeIPv4: DefaultProbeIPv4, Ports: func(string) []uint16 { reads++; return nil }}
	h, other := expect.Must(NewHost(ns, config)), expect.Must(NewHost(ns, config))
	defer h.Close()
	defer other.Close()
	pods := map[string][]netip.Addr{"a": {netip.MustParseAddr("10.0.0.1")}}
	repairs := func() bool { return expect.Must(h.Sync(pods)) }
	settle := func() {
		repairs()
		h.seenAt = h.seenAt.Add(-2 * commitTime)
		repairs()
		if h.seen.Namespace == 0 {
			t.Skip("the kernel gives namespaces no cookies")
		}
		reads = 0
		expect.Equal(t, "a repair at rest", repairs(), false)
		expect.Equal(t, "readings at rest", reads, 0)
	}
	repairs()

	settle()
	expect.NoError(t, other.Remove())
	expect.Equal(t, "a repair after another's transaction", repairs(), true)

	settle()
	pods["b"] = []netip.Addr{netip.MustParseAddr("10.0.0.2")}
	expect.Equal(t, "a repair for a new pod", repairs(), true)
}

func TestAVersionIsReadTwiceAndThenTrusted(t *testing.T) {
	conn := expect.Must(nft.Dial(nstest.New(t)))
	defer conn.Close()
	var r readings
	// isKept ages what it reads, and reports whether that was the reading from before.
	isKept := func() bool {
		known := expect.Must(r.read(conn))
		if known.version.Namespace == 0 {
			t.Skip("the kernel gives namespaces no cookies")
		}
		kept := known.verified != ""
		known.verified, known.at = "inputs", known.at.Add(-2*maxReadingAge)
		r.keep(known)
		return kept
	}
	expect.Equal(t, "kept", [3]bool{isKept(), isKept(), isKept()}, [3]bool{false, false, true})

	var b nft.Batch
	b.Repair(expect.Must(conn.Compare(zoneTable(), nil)))
	expect.NoError(t, conn.Commit(&b))
	expect.Equal(t, "kept after a transaction", [3]bool{isKept(), isKept(), isKept()}, [3]bool{false, false, true})
}
