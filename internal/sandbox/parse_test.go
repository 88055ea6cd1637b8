package sandbox

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"
)

func packet(header string) []byte {
	const tcp = "04d2005000000000000000005018000000000000" + "6869"
	data, _ := hex.DecodeString(header + tcp)
	return data
}

var (
	packet4 = packet("4500002a000000004006" + "0000" + "0a000001" + "0a000002")
	packet6 = packet("6000000000160640" + "fd000000000000000000000000000001" + "fd000000000000000000000000000002")
)

func TestSegmentsOfBothFamiliesAreRead(t *testing.T) {
	for want, data := range map[string][]byte{"10.0.0.1:1234 10.0.0.2:80 hi": packet4, "[fd00::1]:1234 [fd00::2]:80 hi": packet6} {
		s, _ := parseSegment(data)
		if got := fmt.Sprintf("%s %s %s", s.From, s.To, s.Payload); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzParseSegment(f *testing.F) {
	f.Add(packet4)
	f.Add(packet6)
	f.Fuzz(func(t *testing.T, data []byte) {
		if s, ok := parseSegment(data); ok && (!s.From.IsValid() || !strings.HasSuffix(string(data), string(s.Payload))) {
			t.Errorf("read %+v", s)
		}
	})
}
