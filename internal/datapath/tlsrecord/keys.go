package tlsrecord

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"hash"

	"golang.org/x/crypto/chacha20poly1305"
)

const nonceSize = 12

type suite struct {
	hash    func() hash.Hash
	keySize int
	aead    func(key []byte) (cipher.AEAD, error)
}

func suiteByID(id uint16) (suite, error) {
	switch id {
	case tls.TLS_AES_128_GCM_SHA256:
		return suite{sha256.New, 16, newGCM}, nil
	case tls.TLS_AES_256_GCM_SHA384:
		return suite{sha512.New384, 32, newGCM}, nil
	case tls.TLS_CHACHA20_POLY1305_SHA256:
		return suite{sha256.New, chacha20poly1305.KeySize, chacha20poly1305.New}, nil
	}
	return suite{}, fmt.Errorf("tls: %s is not a TLS 1.3 cipher suite", tls.CipherSuiteName(id))
}

func newGCM(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCM(block)
}

// expand is HKDF-Expand-Label with an empty context (RFC 8446, section 7.1).
func (s suite) expand(secret []byte, label string, size int) ([]byte, error) {
	label = "tls13 " + label
	info := binary.BigEndian.AppendUint16(nil, uint16(size))
	info = append(info, byte(len(label)))
	info = append(info, label...)
	info = append(info, 0)
	return hkdf.Expand(s.hash, secret, string(info), size)
}

// Keys is what protects one direction of a connection.
type Keys struct {
	Secret []byte // the current application traffic secret
	Seq    uint64 // the number of the next record
}

type direction struct {
	Keys
	aead cipher.AEAD
	iv   [nonceSize]byte
	// nonce lives here because a local array would escape through the AEAD
	// interface and cost an allocation for each record.
	nonce [nonceSize]byte
}

func (d *direction) install(s suite, keys Keys) error {
	if want := s.hash().Size(); len(keys.Secret) != want {
		return fmt.Errorf("tls: traffic secret has %d bytes, want %d", len(keys.Secret), want)
	}
	key, err := s.expand(keys.Secret, "key", s.keySize)
	if err != nil {
		return err
	}
	iv, err := s.expand(keys.Secret, "iv", nonceSize)
	if err != nil {
		return err
	}
	aead, err := s.aead(key)
	if err != nil {
		return err
	}
	*d = direction{Keys: keys, aead: aead, iv: [nonceSize]byte(iv)}
	return nil
}

// update moves to the next generation of keys (RFC 8446, section 7.2).
func (d *direction) update(s suite) error {
	secret, err := s.expand(d.Secret, "traffic upd", len(d.Secret))
	if err != nil {
		return err
	}
	return d.install(s, Keys{Secret: secret})
}

// next uses up a sequence number and returns its nonce.
func (d *direction) next() []byte {
	d.nonce = d.iv
	binary.BigEndian.PutUint64(d.nonce[4:], binary.BigEndian.Uint64(d.iv[4:])^d.Seq)
	d.Seq++
	return d.nonce[:]
}
