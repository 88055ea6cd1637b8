package scenario

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path"
	"sync"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// standInTLS gives each handshake a new certificate of the mesh for an account.
func (r *run) standInTLS(account string, lifetime time.Duration) *tls.Config {
	issue := func() (*tls.Certificate, error) {
		return new(r.mesh.Root.Pair(r.expand(identity(account)), lifetime)), nil
	}
	return &tls.Config{
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return issue() },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return issue() },
		ClientAuth:           tls.RequireAndVerifyClientCert, ClientCAs: r.mesh.Root.Pool(),
		InsecureSkipVerify: true, //nolint:gosec // A proxy's certificate has no host name, and it is the proxy that is under test.
	}
}

// serveHBONE answers tunnels in a target by itself, as Envoy does.
func (r *run) serveHBONE(target string, config *tls.Config, handle func(*hbone.Request, *hbone.Stream)) {
	server := &hbone.Server{TLS: config, Options: hbone.Options{HandshakeTimeout: harness.Patience}, Handler: func(request *hbone.Request) {
		if stream, err := request.Accept(nil); err == nil {
			defer stream.Close()
			handle(request, stream)
		}
	}}
	listener := r.mesh.Listen(target, wellknown.HBONEPort)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(r.Context(), listener) })
	r.Cleanup(serving.Wait)
}

func caller(request *hbone.Request) string {
	return path.Base(request.TLS.PeerCertificates[0].URIs[0].Path)
}

type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// join copies both ways until both have ended, and closes b.
func join(ctx context.Context, a, b halfCloser) {
	defer b.Close()
	defer context.AfterFunc(ctx, func() { b.Close() })()
	var copying sync.WaitGroup
	for _, ends := range [][2]halfCloser{{a, b}, {b, a}} {
		copying.Go(func() {
			_, _ = io.Copy(ends[0], ends[1])
			_ = ends[0].CloseWrite()
		})
	}
	copying.Wait()
}

// readProxyHeader describes a PROXY protocol header for TCP over IPv4 whose one
// TLV is an identity.
func readProxyHeader(conn net.Conn) string {
	const signature, identityType = "\r\n\r\n\x00\r\nQUIT\n\x21\x11", 0xD0
	var fixed [16]byte
	_, err := io.ReadFull(conn, fixed[:])
	body := make([]byte, binary.BigEndian.Uint16(fixed[14:]))
	if _, bodyErr := io.ReadFull(conn, body); err != nil || bodyErr != nil || string(fixed[:14]) != signature || len(body) < 15 || body[12] != identityType {
		return fmt.Sprintf("got the bad header %x %x", fixed, body)
	}
	destination := netip.AddrPortFrom(netip.AddrFrom4([4]byte(body[4:8])), binary.BigEndian.Uint16(body[10:]))
	return fmt.Sprintf("for %s from %s as %s", destination, netip.AddrFrom4([4]byte(body[:4])), body[15:])
}
