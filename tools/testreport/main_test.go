package main

import (
	"strings"
	"testing"
)

func TestOnlyPassesAndSkipsForIstioSucceed(t *testing.T) {
	const pass = `{"Action":"pass","Package":"p","Test":"A"}` + "\n"
	ending := func(output, action, test string) string {
		return pass + `{"Action":"output","Package":"p","Test":"B","Output":"` + output + `"}` + "\n" +
			`{"Action":"` + action + `","Package":"p","Test":"` + test + `"}`
	}
	for _, c := range []struct {
		input, want string
		ok          bool
	}{
		{"go test ./...\n" + pass, "go test ./...\n1 passed, 0 failed, 0 skipped", true},
		{ending("set ZTUNNEL_BIN", "skip", "B"), "1 passed, 0 failed, 1 skipped", true},
		{ending("FLANNEL_DIR is not set", "skip", "B"), "1 passed, 0 failed, 1 skipped", true},
		{ending("no nft", "skip", "B"), "no nftB was skipped", false},
		{ending("wrong", "fail", "B"), "wrong1 passed, 1 failed", false},
		{ending("panic", "fail", ""), "panic1 passed, 1 failed", false},
		{"", "0 passed", false},
	} {
		var out strings.Builder
		if ok := report(strings.NewReader(c.input), &out); ok != c.ok || !strings.Contains(out.String(), c.want) {
			t.Errorf("for %q: %t and %q, want %t and %q", c.input, ok, &out, c.ok, c.want)
		}
	}
}
