package controlconn

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"
)

const (
	jwtTokenType        = "urn:ietf:params:oauth:token-type:jwt"
	maxExchangeResponse = 64 << 10
)

// Exchange is an OAuth 2.0 token exchange (RFC 8693). It turns a platform's token into one that the CA accepts.
type Exchange struct {
	// URL is the token endpoint. It must be https.
	URL string
	// RootCA verifies the endpoint, in the forms of Options.RootCA. The default is the system's roots.
	RootCA string
	// Audience and Scope describe the token wanted. The default audience is istio-ca.
	Audience, Scope string
	// SubjectTokenType describes the token sent. The default is a JWT.
	SubjectTokenType string

	mu      sync.Mutex
	subject string
	token   string
	renewAt time.Time
}

// Check reports an endpoint that must not be sent a token.
func (e *Exchange) Check() error {
	if u, err := url.Parse(e.URL); err != nil || u.Scheme != "https" || u.Host == "" {
		return fmt.Errorf("token exchange URL %q must start with https://", e.URL)
	}
	return nil
}

func (e *Exchange) trade(ctx context.Context, dialer *net.Dialer, subject string) (string, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if subject == e.subject && time.Now().Before(e.renewAt) {
		return e.token, nil
	}
	if err := e.Check(); err != nil {
		return "", err
	}
	token, lifetime, err := e.post(ctx, dialer, subject)
	if err != nil {
		return "", fmt.Errorf("token exchange: %w", err)
	}
	// Round drops the monotonic reading, which stands still while a VM is suspended.
	e.subject, e.token, e.renewAt = subject, token, time.Now().Round(0).Add(lifetime/2)
	return token, nil
}

func (e *Exchange) post(ctx context.Context, dialer *net.Dialer, subject string) (string, time.Duration, error) {
	roots, err := Options{Address: e.URL, RootCA: cmp.Or(e.RootCA, "SYSTEM")}.roots(nil)
	if err != nil {
		return "", 0, err
	}
	form := url.Values{
		"grant_type":           {"urn:ietf:params:oauth:grant-type:token-exchange"},
		"subject_token":        {subject},
		"subject_token_type":   {cmp.Or(e.SubjectTokenType, jwtTokenType)},
		"requested_token_type": {"urn:ietf:params:oauth:token-type:access_token"},
		"audience":             {cmp.Or(e.Audience, "istio-ca")},
	}
	if e.Scope != "" {
		form.Set("scope", e.Scope)
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, e.URL, strings.NewReader(form.Encode()))
	if err != nil {
		return "", 0, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	// A bare transport follows no redirect, so the token goes nowhere but to the configured endpoint.
	transport := &http.Transport{DialContext: dialer.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return "", 0, err
	}
	defer resp.Body.Close()
	var body struct {
		AccessToken string `json:"access_token"`
		ExpiresIn   int32  `json:"expires_in"`
		Error       string `json:"error"`
	}
	err = json.NewDecoder(io.LimitReader(resp.Body, maxExchangeResponse)).Decode(&body)
	switch {
	case resp.StatusCode != http.StatusOK:
		// The description is left out because some servers quote the token in it.
		return "", 0, fmt.Errorf("%s answered %d with error %.40q", req.URL.Host, resp.StatusCode, strings.ReplaceAll(body.Error, subject, ""))
	case err != nil || body.AccessToken == "":
		return "", 0, fmt.Errorf("%s answered without an access_token", req.URL.Host)
	}
	return body.AccessToken, time.Duration(body.ExpiresIn) * time.Second, nil
}
