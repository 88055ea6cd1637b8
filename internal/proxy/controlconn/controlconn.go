// Package controlconn dials an xDS server or a CA: ambientd's control, or istiod.
package controlconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"github.com/ambientd/ambientd/internal/datapath/sock"
	"github.com/ambientd/ambientd/internal/mesh/pki"
)

// MaxResponseSize is the largest message accepted from the server.
const MaxResponseSize = 200 << 20

// Options say where the server is and how each side proves who it is.
type Options struct {
	// Address is host:port, with or without https://.
	Address string
	// RootCA verifies the server: a file, inline PEM, or SYSTEM.
	RootCA string
	// AltHostname is accepted in the server's certificate, as well as the host that was dialled.
	AltHostname string
	// TokenFile holds the bearer token, and is read for every call. Token is used if it is empty.
	TokenFile, Token string
	// Exchange, if set, trades that token for the one that the server accepts.
	Exchange *Exchange
	// ClusterID is sent as the clusterid header.
	ClusterID string
	// Headers are added to every call. Their names are in lower case.
	Headers map[string]string
	// Mark is the SO_MARK that exempts the connection from capture, where the proxy shares the captured namespace.
	Mark int
	// Enrolled returns the certificate and roots that a VM got from the CA, if it has any.
	// The certificate is presented, and the roots are trusted in place of RootCA.
	Enrolled func() (*tls.Certificate, []*x509.Certificate)
}

// Check reports a mistake that no retry would cure.
func (o Options) Check() error {
	_, _, err := o.hostPort()
	return err
}

func (o Options) hostPort() (host, port string, err error) {
	host, port, err = net.SplitHostPort(strings.TrimSuffix(strings.TrimPrefix(o.Address, "https://"), "/"))
	if err != nil || host == "" || strings.Contains(host, "/") {
		return "", "", fmt.Errorf("address %q must be host:port or https://host:port", o.Address)
	}
	return host, port, nil
}

// Dial returns a connection with the roots and the client certificate as they are now.
// Callers dial again after a failure, which is how both are picked up when they change.
func (o Options) Dial() (*grpc.ClientConn, error) {
	host, port, err := o.hostPort()
	if err != nil {
		return nil, err
	}
	var cert *tls.Certificate
	var enrolledRoots []*x509.Certificate
	if o.Enrolled != nil {
		cert, enrolledRoots = o.Enrolled()
	}
	roots, err := o.roots(enrolledRoots)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		// crypto/tls can check only one name. VerifyConnection does its work for both.
		InsecureSkipVerify: true,
		VerifyConnection: func(cs tls.ConnectionState) error {
			return verifyServer(cs.PeerCertificates, roots, host, o.AltHostname)
		},
	}
	if cert != nil {
		config.Certificates = []tls.Certificate{*cert}
	}
	dialer := o.dialer()
	return grpc.NewClient("passthrough:///"+net.JoinHostPort(host, port),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", addr) }),
		grpc.WithTransportCredentials(credentials.NewTLS(config)),
		grpc.WithPerRPCCredentials(callHeaders{options: o, hasCertificate: cert != nil}),
		// istiod hangs up on more than one ping in 15 s.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxResponseSize)),
		grpc.WithDisableServiceConfig(),
	)
}

// LocalAddr returns the address from which this machine reaches the server. It sends the server nothing.
func (o Options) LocalAddr(ctx context.Context) (netip.Addr, error) {
	host, port, err := o.hostPort()
	if err != nil {
		return netip.Addr{}, err
	}
	conn, err := o.dialer().DialContext(ctx, "udp", net.JoinHostPort(host, port))
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}

func (o Options) dialer() *net.Dialer {
	d := &net.Dialer{Timeout: 5 * time.Second}
	if o.Mark != 0 {
		d.Control = sock.Marking(o.Mark)
		// The captured resolver cannot answer before this connection is up.
		d.Resolver = &net.Resolver{PreferGo: true, Dial: (&net.Dialer{Control: d.Control}).DialContext}
	}
	return d
}

func (o Options) roots(enrolled []*x509.Certificate) (*x509.CertPool, error) {
	if o.RootCA == "SYSTEM" {
		return x509.SystemCertPool()
	}
	if len(enrolled) > 0 {
		return pki.Pool(enrolled), nil
	}
	text, name := []byte(o.RootCA), "inline PEM"
	if !strings.Contains(o.RootCA, "-----BEGIN") {
		var err error
		if text, err = os.ReadFile(o.RootCA); err != nil {
			return nil, fmt.Errorf("read the root that verifies %s: %w", o.Address, err)
		}
		name = o.RootCA
	}
	certs, err := pki.ParseCertificates(text)
	if err != nil {
		return nil, fmt.Errorf("read the root that verifies %s: %s: %w", o.Address, name, err)
	}
	return pki.Pool(certs), nil
}

func verifyServer(chain []*x509.Certificate, roots *x509.CertPool, host, alt string) error {
	if len(chain) == 0 {
		return errors.New("the server sent no certificate")
	}
	if alt != "" && chain[0].VerifyHostname(alt) == nil {
		host = alt
	}
	_, err := chain[0].Verify(x509.VerifyOptions{DNSName: host, Roots: roots, Intermediates: pki.Pool(chain[1:])})
	return err
}

type callHeaders struct {
	options        Options
	hasCertificate bool
}

func (callHeaders) RequireTransportSecurity() bool { return true }

func (c callHeaders) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	headers := map[string]string{}
	maps.Copy(headers, c.options.Headers)
	if c.options.ClusterID != "" {
		headers["clusterid"] = c.options.ClusterID
	}
	token, err := c.options.token(ctx)
	// A VM outlives its token: the certificate alone is enough.
	if err != nil && !c.hasCertificate {
		return nil, err
	}
	if token != "" {
		headers["authorization"] = "Bearer " + token
	}
	return headers, nil
}

func (o Options) token(ctx context.Context) (string, error) {
	token := o.Token
	if o.TokenFile != "" {
		text, err := os.ReadFile(o.TokenFile)
		if err != nil {
			return "", fmt.Errorf("read the token: %w", err)
		}
		token = string(text)
	}
	token = strings.TrimSpace(token)
	if o.Exchange == nil || token == "" {
		return token, nil
	}
	return o.Exchange.trade(ctx, o.dialer(), token)
}
