package controlconn

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func endpoint(t *testing.T, handle http.HandlerFunc) *Exchange {
	server := httptest.NewTLSServer(handle)
	t.Cleanup(server.Close)
	return &Exchange{URL: server.URL + "/token", RootCA: string(pki.EncodeCertificates(server.Certificate())), Scope: "mesh"}
}

func TestPlatformTokenIsExchangedOnceUntilItChanges(t *testing.T) {
	var calls atomic.Int32
	exchange := endpoint(t, func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		for name, want := range map[string]string{
			"grant_type": "urn:ietf:params:oauth:grant-type:token-exchange", "subject_token_type": jwtTokenType, "audience": "istio-ca", "scope": "mesh",
		} {
			if got := r.PostFormValue(name); got != want {
				t.Errorf("%s is %q", name, got)
			}
		}
		fmt.Fprintf(w, `{"access_token":"for-%s","token_type":"Bearer","expires_in":3600}`, r.PostFormValue("subject_token"))
	})
	dir := t.TempDir()
	headers := callHeaders{options: Options{TokenFile: filepath.Join(dir, "token"), Exchange: exchange, ClusterID: "c1"}}
	for _, token := range []string{"one", "one", "two"} {
		setup.WriteFiles(t, dir, map[string][]byte{"token": []byte(token + "\n")})
		if got, err := headers.GetRequestMetadata(t.Context()); got["authorization"] != "Bearer for-"+token || got["clusterid"] != "c1" {
			t.Errorf("got %v, %v", got, err)
		}
	}
	if calls.Load() != 2 {
		t.Errorf("%d exchanges, want 2", calls.Load())
	}
}

func TestFailedExchangeSaysWhyAndLeaksNothing(t *testing.T) {
	const secret = "platform-secret"
	answer := func(code int, body string) *Exchange {
		return endpoint(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(code)
			fmt.Fprint(w, body)
		})
	}
	untrusted := answer(200, `{"access_token":"x"}`)
	untrusted.RootCA = string(certificates.NewRoot("other").RootPEM())
	for want, exchange := range map[string]*Exchange{
		"invalid_grant":           answer(400, `{"error":"invalid_grant","error_description":"bad `+secret+`"}`),
		"answered 307":            answer(307, ""),
		"without an access_token": answer(200, "<html>"),
		"unknown authority":       untrusted,
		"https://":                {URL: strings.Replace(untrusted.URL, "https", "http", 1)},
	} {
		options := Options{Token: secret, Exchange: exchange}
		_, err := callHeaders{options: options}.GetRequestMetadata(t.Context())
		expect.Error(t, err, want)
		if strings.Contains(err.Error(), secret) {
			t.Errorf("the error quotes the token: %v", err)
		}
		if got, err := (callHeaders{options, true}).GetRequestMetadata(t.Context()); err != nil || got["authorization"] != "" {
			t.Errorf("with a certificate: got %v, %v; want to go on without a token", got, err)
		}
	}
}

func TestServerMayHaveEitherName(t *testing.T) {
	server := certificates.NewRoot("root").Leaf("spiffe://td/control", time.Now().Add(-time.Minute), time.Hour)
	roots := pki.Pool(server.Roots())
	expect.NoError(t, verifyServer(server.Chain, roots, "127.0.0.1", "other"))
	expect.NoError(t, verifyServer(server.Chain, roots, "other", "127.0.0.1"))
	expect.Error(t, verifyServer(server.Chain, roots, "other", "another"), "other")
	expect.Error(t, verifyServer(server.Chain, pki.Pool(certificates.NewRoot("b").Chain), "127.0.0.1", ""), "unknown authority")
}
