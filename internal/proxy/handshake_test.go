package proxy

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
)

func TestPeersWithoutTheRightCertificateGetNoByteThrough(t *testing.T) {
	const clientID = "spiffe://cluster.local/ns/shop/sa/web"
	n := newNode(t)
	p := n.start().waitReady()
	for name, change := range map[string]func(*hbone.Dialer){
		"wrong root":         func(d *hbone.Dialer) { d.TLS.Certificates[0] = certificates.NewRoot("root").Pair(clientID, time.Hour) },
		"expired":            func(d *hbone.Dialer) { d.TLS.Certificates[0] = n.ca.Pair(clientID, -time.Hour) },
		"wrong trust domain": func(d *hbone.Dialer) { d.TLS.Certificates[0] = n.ca.Pair("spiffe://other/ns/shop/sa/web", time.Hour) },
		"no SPIFFE identity": func(d *hbone.Dialer) { d.TLS.Certificates[0] = n.ca.Pair("https://cluster.local/web", time.Hour) },
		"none":               func(d *hbone.Dialer) { d.TLS.Certificates = nil },
	} {
		d := n.dialer(n.peer)
		change(d)
		if conn, _ := n.tunnelled(d); conn != nil {
			t.Errorf("%s: the client got a stream", name)
		}
	}
	p.waitMetric("ambientd_proxy_connections", 0)
}

func TestServersWithoutTheRightCertificateGetNoByte(t *testing.T) {
	n := newNode(t)
	p := n.start().waitReady()
	l := nstest.Listen(t, n.peer, remoteIP+":15008")
	for _, c := range []struct {
		ca       *certificates.Cert
		id       string
		lifetime time.Duration
		logged   string
	}{
		{certificates.NewRoot("root"), remoteID, time.Hour, "unknown authority"},
		{n.ca, podID, time.Hour, "wrong identity"},
		{n.ca, remoteID, -time.Hour, "expired"},
	} {
		config := n.ca.Config(remoteID)
		config.Certificates[0] = c.ca.Pair(c.id, c.lifetime)
		served := make(chan int64, 1)
		go func() { served <- serveTLSOnce(l, config) }()
		if _, err := n.outbound(remoteIP + ":80"); !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
			t.Errorf("%s: the client saw %v, want a reset", c.logged, err)
		}
		if got := <-served; got != 0 {
			t.Errorf("%s: the server read %d bytes", c.logged, got)
		}
		p.waitLog(c.logged)
	}
}

func serveTLSOnce(l net.Listener, config *tls.Config) int64 {
	conn, err := l.Accept()
	if err != nil {
		return -1
	}
	defer conn.Close()
	n, _ := io.CopyN(io.Discard, tls.Server(conn, config), 1)
	return n
}
