package authn

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/sys/atomicfile"
)

const keySize = 32

// A token is a JWT, so that tools can read its expiry. Only this one header is accepted.
var tokenHeader = base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"HS256","typ":"JWT"}`))

type claims struct {
	Caller
	Expiry int64 `json:"exp"`
}

// TokenKey signs and checks tokens where there is no API server to do it.
type TokenKey struct {
	secret []byte
}

// OpenTokenKey reads the key in a state directory, and makes it if it is not there.
func OpenTokenKey(stateDir string) (*TokenKey, error) {
	path := filepath.Join(stateDir, "token.key")
	secret, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		secret = make([]byte, keySize)
		rand.Read(secret)
		if err = os.MkdirAll(stateDir, 0o700); err == nil {
			err = atomicfile.Writer{Mode: 0o600, Place: os.Link}.Write(path, bytes.NewReader(secret))
		}
		if errors.Is(err, fs.ErrExist) {
			secret, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("open the token key: %w", err)
	}
	if len(secret) < keySize {
		return nil, fmt.Errorf("token key %s is shorter than %d bytes; remove it to have a new one made", path, keySize)
	}
	return &TokenKey{secret: secret}, nil
}

// MintToken returns a token for caller that a control with the same state directory accepts for ttl.
func MintToken(stateDir string, caller Caller, ttl time.Duration) (string, error) {
	if caller.Namespace == "" || caller.ServiceAccount == "" {
		return "", errors.New("a token needs a namespace and a service account")
	}
	key, err := OpenTokenKey(stateDir)
	if err != nil {
		return "", err
	}
	payload, err := json.Marshal(claims{Caller: caller, Expiry: time.Now().Add(ttl).Unix()})
	if err != nil {
		return "", err
	}
	return key.sign(base64.RawURLEncoding.EncodeToString(payload)), nil
}

func (k *TokenKey) sign(payload string) string {
	signed := tokenHeader + "." + payload
	mac := hmac.New(sha256.New, k.secret)
	mac.Write([]byte(signed))
	return signed + "." + base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// Verify checks a token from MintToken.
func (k *TokenKey) Verify(_ context.Context, token string) (Caller, error) {
	if !hmac.Equal([]byte(token), []byte(k.sign(payloadOf(token)))) {
		return Caller{}, errors.New("it is not signed with this control's token key")
	}
	c, err := readClaims(token)
	if err != nil {
		return Caller{}, err
	}
	if expiry := time.Unix(c.Expiry, 0); !time.Now().Before(expiry) {
		return Caller{}, fmt.Errorf("it expired at %s", expiry.UTC().Format(time.RFC3339))
	}
	return c.Caller, nil
}

func payloadOf(token string) string {
	_, rest, _ := strings.Cut(token, ".")
	payload, _, _ := strings.Cut(rest, ".")
	return payload
}

// readClaims does not check the signature.
func readClaims(token string) (claims, error) {
	var c claims
	payload, err := base64.RawURLEncoding.DecodeString(payloadOf(token))
	if err != nil || json.Unmarshal(payload, &c) != nil {
		return c, errors.New("it is not a JWT")
	}
	return c, nil
}
