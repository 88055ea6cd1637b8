package tlsrecord

import (
	"bytes"
	"crypto/tls"
	"errors"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// pair returns a server and a client that share fixed keys.
func pair(t testing.TB, seq uint64) (sender, receiver *Conn) {
	keys := Keys{Secret: bytes.Repeat([]byte{7}, 32), Seq: seq}
	state := State{Suite: tls.TLS_AES_128_GCM_SHA256, Read: keys, Write: keys}
	sender, err := Resume(state)
	expect.NoError(t, err)
	state.Client = true
	receiver, err = Resume(state)
	expect.NoError(t, err)
	return sender, receiver
}

func TestWornKeysAreReplacedBeforeTheRecordLimit(t *testing.T) {
	sender, receiver := pair(t, rekeyAfter-1)
	for i, wantUpdate := range []bool{false, true, false} {
		buf, err := sender.AppendUpdate(nil)
		expect.NoError(t, err)
		if (len(buf) > 0) != wantUpdate || len(buf) > UpdateSize {
			t.Fatalf("batch %d starts with %d bytes", i, len(buf))
		}
		expectData(t, &end{Conn: receiver, unread: sender.appendRecord(buf, typeData, 'x')}, []byte("x"))
	}
	if sender.write.Seq != 2 {
		t.Errorf("sequence number %d after the update, want 2", sender.write.Seq)
	}
}

func TestBreachesOfTheProtocolDrawTheRightAlert(t *testing.T) {
	// Each record is its content, then its type.
	for name, c := range map[string]struct {
		records []string
		want    tls.AlertError
	}{
		"only padding":            {[]string{"\x00\x00"}, alertUnexpectedMessage},
		"unknown type":            {[]string{"x\x14"}, alertUnexpectedMessage},
		"short alert":             {[]string{"\x02\x15"}, alertDecodeError},
		"empty handshake":         {[]string{"\x16"}, alertUnexpectedMessage},
		"certificate request":     {[]string{"\x0d\x00\x00\x00\x16"}, alertUnexpectedMessage},
		"data inside a ticket":    {[]string{"\x04\x00\x00\x09ab\x16", "x\x17"}, alertUnexpectedMessage},
		"huge ticket":             {[]string{"\x04\xff\x00\x00\x16"}, alertDecodeError},
		"bad KeyUpdate request":   {[]string{"\x18\x00\x00\x01\x02\x16"}, alertIllegalParameter},
		"bytes after a KeyUpdate": {[]string{"\x18\x00\x00\x01\x00\x04\x16"}, alertUnexpectedMessage},
		"too much plaintext":      {[]string{string(bytes.Repeat([]byte{typeData}, MaxPlaintext+2))}, alertRecordOverflow},
		"endless empty records":   {repeat("\x17", maxIdleRecords+1), alertUnexpectedMessage},
	} {
		sender, receiver := pair(t, 0)
		var err error
		for _, r := range c.records {
			expect.NoError(t, err)
			_, _, err = receiver.Open(sender.appendRecord(nil, r[len(r)-1], []byte(r[:len(r)-1])...))
		}
		if fault, ok := errors.AsType[*Fault](err); !ok || fault.Alert != c.want {
			t.Errorf("%s: %v, want alert %d", name, err, c.want)
		}
	}
}

func repeat(s string, n int) (all []string) {
	for range n {
		all = append(all, s)
	}
	return all
}

func TestSealingAndOpeningAllocateNothing(t *testing.T) {
	sender, receiver := pair(t, 0)
	buf := make([]byte, HeaderSize+MaxPlaintext, MaxSealed)
	if n := testing.AllocsPerRun(20, func() { _, _, err := receiver.Open(sender.Seal(buf, 0)); expect.NoError(t, err) }); n != 0 {
		t.Errorf("%v allocations for each record", n)
	}
}

// FuzzOpen opens its input as it is, and then seals its parts as records so
// that they reach the code behind the authentication.
func FuzzOpen(f *testing.F) {
	f.Add([]byte("\x17\x03\x03\x00\x11aaaaaaaaaaaaaaaaa"))
	f.Add([]byte("hello\x17|\x04\x00\x00\x03a\x16|bc\x16|\x18\x00\x00\x01\x01\x16"))
	f.Add([]byte("\x01\x5a\x15|\x01\x00\x15\x00\x00"))
	f.Fuzz(func(t *testing.T, input []byte) {
		_, receiver := pair(t, 0)
		if data, _, _ := receiver.Open(bytes.Clone(input)); len(data) > 0 {
			t.Fatalf("unauthenticated input gave %q", data)
		}
		sender, receiver := pair(t, 0)
		for part := range bytes.SplitSeq(input[:min(len(input), MaxPlaintext)], []byte("|")) {
			record := sender.appendRecord(nil, 0, part...)
			data, size, err := receiver.Open(record)
			if err != nil {
				return
			}
			if size != len(record) || !bytes.HasPrefix(part, data) || len(receiver.message) > maxMessage+4 {
				t.Fatalf("record %q gave %q and size %d", part, data, size)
			}
		}
	})
}
