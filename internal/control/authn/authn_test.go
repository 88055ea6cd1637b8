package authn

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

var proxy = Caller{Namespace: "istio-system", ServiceAccount: "ztunnel", Pod: "p", Node: "n1"}

func TestTokenIsBoundToItsKeyClaimsAndLifetime(t *testing.T) {
	dir := t.TempDir()
	token := expect.Must(MintToken(dir, proxy, time.Hour))
	key := expect.Must(OpenTokenKey(dir))
	if got, err := key.Verify(t.Context(), token); got != proxy {
		t.Fatalf("got %+v, %v", got, err)
	}
	other := expect.Must(MintToken(dir, Caller{Namespace: "a", ServiceAccount: "b"}, time.Hour))
	for name, c := range map[string]struct{ token, want string }{
		"expired":       {expect.Must(MintToken(dir, proxy, -time.Second)), "expired"},
		"another key":   {expect.Must(MintToken(t.TempDir(), proxy, time.Hour)), "not signed"},
		"edited claims": {strings.Replace(other, payloadOf(other), payloadOf(token), 1), "not signed"},
		"empty":         {"", "not signed"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := key.Verify(t.Context(), c.token)
			expect.Error(t, err, c.want)
		})
	}
}

func TestCacheOutlastsAnOutageButNotARefusalOrTheToken(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		var verdict error
		reviews := 0
		cache := NewCache(func(context.Context, string) (Caller, error) { reviews++; return proxy, verdict })
		token := expect.Must(MintToken(dir, proxy, 20*time.Minute))
		check := func(after time.Duration, answer error, want string) {
			t.Helper()
			time.Sleep(after)
			verdict = answer
			_, err := cache.Verify(t.Context(), token)
			expect.Error(t, err, want)
		}
		check(0, ErrUnavailable, "cannot be checked")
		check(0, nil, "")
		check(time.Second, nil, "")
		if reviews != 2 {
			t.Errorf("%d reviews, want the second answer to be reused", reviews)
		}
		check(time.Minute, ErrUnavailable, "")
		check(0, errors.New("its pod is gone"), "gone")
		check(0, ErrUnavailable, "cannot be checked")
		check(0, nil, "")
		check(20*time.Minute, ErrUnavailable, "cannot be checked")
	})
}

func FuzzVerifyToken(f *testing.F) {
	key := &TokenKey{secret: make([]byte, keySize)}
	f.Add(expect.Must(MintToken(f.TempDir(), proxy, time.Hour)))
	f.Add("e30.e30.")
	f.Fuzz(func(t *testing.T, token string) {
		_, _ = readClaims(token)
		if _, err := key.Verify(t.Context(), token); err == nil {
			t.Errorf("accepted %q", token)
		}
	})
}
