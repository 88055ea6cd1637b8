package sockdiag

import (
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzParse(f *testing.F) {
	f.Add([]byte{})
	f.Add(make([]byte, attributes+4))
	f.Add(append(make([]byte, attributes), 8, 0, markAttribute, 0, 1, 2, 3, 4))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := Parse(unix.IPPROTO_TCP, data)
		if err == nil && !s.Local.IsValid() {
			t.Errorf("socket %v", s)
		}
		if s.Mark != 0 && len(data) < attributes+8 {
			t.Error("a mark came from a reply too short to hold one")
		}
	})
}
