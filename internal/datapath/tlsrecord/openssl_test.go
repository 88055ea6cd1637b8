package tlsrecord

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// openssl is s_client or s_server. What is typed is sent, apart from commands,
// and what it receives is printed among its other output.
type openssl struct {
	stdin  io.Writer
	stdout *bufio.Reader
	stderr *bufio.Reader
}

func awaitLine(t *testing.T, r *bufio.Reader, prefix string) string {
	t.Helper()
	for {
		line, err := r.ReadString('\n')
		if err != nil {
			t.Fatalf("openssl ended before it printed %.40q: %v", prefix, err)
		}
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(rest)
		}
	}
}

func withOpenSSL(t *testing.T, client bool, options ...string) (*end, *openssl) {
	t.Helper()
	if _, err := exec.LookPath("openssl"); err != nil {
		t.Skip("openssl is not installed")
	}
	cert, key := certificates.PEM(config().Certificates[0])
	own, root := filepath.Join(t.TempDir(), "own.pem"), filepath.Join(t.TempDir(), "root.pem")
	expect.NoError(t, errors.Join(os.WriteFile(own, append(cert, key...), 0o600), os.WriteFile(root, ca.RootPEM(), 0o600)))
	l := listen(t)
	args := []string{"s_client", "-connect", l.Addr().String()}
	if client {
		args = []string{"s_server", "-accept", "127.0.0.1:0", "-Verify", "2"}
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	cmd := exec.CommandContext(ctx, "openssl", append(append(args, "-cert", own, "-CAfile", root, "-verify_return_error"), options...)...)
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	stderr, errErr := cmd.StderrPipe()
	expect.NoError(t, errors.Join(inErr, outErr, errErr, cmd.Start()))
	t.Cleanup(func() { cancel(); _ = cmd.Wait() })
	peer := &openssl{stdin, bufio.NewReader(stdout), bufio.NewReader(stderr)}

	var socket net.Conn
	var err error
	if client {
		socket, err = net.DialTimeout("tcp", awaitLine(t, peer.stdout, "ACCEPT "), time.Minute)
	} else {
		socket, err = l.Accept()
	}
	expect.NoError(t, err)
	return start(t, socket, config(), client), peer
}

func (o *openssl) talk(t *testing.T, e *end) {
	t.Helper()
	line := strings.Repeat("data ", 6000) + "end\n"
	_, err := io.WriteString(e, "\n"+line)
	expect.NoError(t, err)
	awaitLine(t, o.stdout, line)
	_, err = io.WriteString(o.stdin, line)
	expect.NoError(t, err)
	expectData(t, e, []byte(line))
}

func TestOpenSSLExchangesPaddedAndSplitRecordsInEverySuite(t *testing.T) {
	for _, suite := range []string{"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"} {
		t.Run(suite, func(t *testing.T) {
			eachRole(t, func(t *testing.T, client bool) {
				// Its tickets, which hold our certificate, do not fit in one such record.
				e, peer := withOpenSSL(t, client, "-ciphersuites", suite, "-record_padding", "256", "-max_send_frag", "512")
				e.step = 100
				peer.talk(t, e)
				moved, err := Resume(e.Export())
				expect.NoError(t, err)
				e.Conn = moved
				peer.talk(t, e)
			})
		})
	}
}

func TestOpenSSLAsksForAndFollowsKeyUpdates(t *testing.T) {
	eachRole(t, func(t *testing.T, client bool) {
		e, peer := withOpenSSL(t, client)
		peer.talk(t, e)
		read, write := e.read.Secret, e.write.Secret
		_, err := io.WriteString(peer.stdin, "K\n")
		expect.NoError(t, err)
		if client { // s_server sends the KeyUpdate at once, but says so only after more data
			first := make([]byte, 1)
			_, err := io.ReadFull(e.socket, first)
			expect.NoError(t, err)
			e.unread = append(e.unread, first...)
			_, err = io.WriteString(e, "\n")
			expect.NoError(t, err)
			awaitLine(t, peer.stdout, "SSL_do_handshake")
		} else {
			awaitLine(t, peer.stderr, "KEYUPDATE")
		}
		peer.talk(t, e)
		peer.talk(t, e)
		if bytes.Equal(read, e.read.Secret) || bytes.Equal(write, e.write.Secret) {
			t.Fatal("a key stayed the same after its KeyUpdate")
		}
		e.requestUpdate(t)
		peer.talk(t, e)
	})
}

func TestOpenSSLAnswersAFlippedBitWithAnAlert(t *testing.T) {
	eachRole(t, func(t *testing.T, client bool) {
		e, _ := withOpenSSL(t, client)
		record := e.appendRecord(nil, typeData, 'x')
		record[len(record)-1] ^= 0x80
		_, err := e.socket.Write(record)
		expect.NoError(t, err)
		if _, err := e.Read(make([]byte, 1)); !errors.Is(err, alertBadRecordMAC) {
			t.Errorf("read %v, want OpenSSL's alert", err)
		}
	})
}
