package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/ambientd/ambientd/internal/datapath/tlsrecord"
	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/identity"
	"github.com/ambientd/ambientd/internal/sys/rawfd"
)

type handshakeError struct{ err error }

func (e *handshakeError) Error() string { return "TLS handshake: " + e.err.Error() }
func (e *handshakeError) Unwrap() error { return e.err }

// handshake runs mutual TLS on fd as the pod, and records the peer in state.
// It takes over fd, and returns another descriptor for the same socket.
func (pod *pod) handshake(ctx context.Context, fd int, state *linkState) (int, *tlsrecord.Conn, error) {
	file := os.NewFile(uintptr(fd), "tunnel")
	defer file.Close()
	p := pod.proxy
	if state.onAppPort() {
		if err := greet(ctx, file, state.Server); err != nil {
			return noSocket, nil, err
		}
	}
	own, err := pod.certificate(ctx, state.Key.Source)
	if err != nil {
		return noSocket, nil, err
	}
	config := &tls.Config{
		Certificates: []tls.Certificate{*own.TLS}, NextProtos: []string{"h2"},
		// Peers have SPIFFE identities and no hostnames, so VerifyConnection checks the whole chain.
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own.TLS, nil },
		VerifyConnection: func(peer tls.ConnectionState) (err error) {
			switch {
			case state.Server:
				state.Peer, err = p.certs.VerifyClient(own, peer.PeerCertificates)
			case state.Key.unknownPeer():
				state.Peer, err = p.certs.VerifyAnyServer(own, peer.PeerCertificates)
			default:
				state.Peer, err = p.certs.VerifyServer(own, peer.PeerCertificates, state.Key.identities())
			}
			return err
		},
	}
	if p.config.Tunnels.PostQuantum {
		config.CurvePreferences = []tls.CurveID{tls.X25519MLKEM768}
	}
	run := tlsrecord.Client
	if state.Server {
		run = tlsrecord.Server
	}
	ctx, cancel := context.WithTimeout(ctx, p.config.Limits.HandshakeTimeout)
	defer cancel()
	records, peer, err := run(ctx, file, config)
	if err != nil {
		if errors.Is(err, context.DeadlineExceeded) {
			p.metrics.reached(pod, tunnel.LimitHandshakeTime)
		} else if state.Server && errors.Is(err, identity.ErrRevoked) {
			p.traffic.CountRevoked(true)
		}
		return noSocket, nil, &handshakeError{err}
	}
	state.Expires = slices.MinFunc([]time.Time{own.TLS.Leaf.NotAfter, peer.PeerCertificates[0].NotAfter}, time.Time.Compare)
	fd, err = rawfd.Dup(file)
	return fd, records, err
}

// certificate waits for the certificate of an identity, which is by default
// the one in the pod's record.
func (pod *pod) certificate(ctx context.Context, id string) (*identity.Certificate, error) {
	if id == "" {
		err := pod.await(ctx, "the record", func(s *mesh.Snapshot) bool {
			w := pod.workload(s)
			if w != nil {
				id = w.Identity
			}
			return w != nil
		})
		if err != nil {
			return nil, err
		}
	}
	pod.holdCertificate(id)
	if own := pod.proxy.certs.Lookup(id); own != nil {
		return own, nil
	}
	ctx, cancel := context.WithTimeout(ctx, pod.proxy.config.WorkloadWait)
	defer cancel()
	own, err := pod.proxy.certs.Get(ctx, id)
	if err != nil {
		return nil, fmt.Errorf("pod %s: %w", pod, err)
	}
	return own, nil
}
