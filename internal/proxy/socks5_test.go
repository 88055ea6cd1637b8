package proxy

import (
	"bytes"
	"io"
	"net/netip"
	"testing"
)

func FuzzSOCKS5(f *testing.F) {
	f.Add([]byte("\x05\x01\x00\x05\x01\x00\x01\x0a\x00\x00\x01\x00\x50"))
	f.Add([]byte("\x05\x02\x02\x00\x05\x01\x00\x03\x02db\x00\x50"))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, input []byte) {
		var replies bytes.Buffer
		to, err := readSOCKS5(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(input), &replies}, func(string) (netip.Addr, error) { return netip.IPv6Loopback(), nil })
		if accepted := replies.Len() == 12; accepted != (err == nil) || accepted && !to.IsValid() {
			t.Errorf("replied %x for %s, %v", replies.Bytes(), to, err)
		}
	})
}
