package identity

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"
)

// Where the Istio agent looks for an SDS socket and for certificate files, so that the same mounts work.
const (
	defaultSDSSocket = "./var/run/secrets/workload-spiffe-uds/socket"
	defaultCertDir   = "./var/run/secrets/workload-spiffe-credentials"
)

// Source is where certificates come from.
type Source interface {
	// Fetch returns the newest certificate for id.
	Fetch(ctx context.Context, id string) (*Certificate, error)
	// Run calls changed whenever Fetch has something new. It returns when ctx ends.
	Run(ctx context.Context, changed func())
}

// chooseSource prefers an SDS socket, then files, then the CA.
func chooseSource(o Options, log *slog.Logger) (Source, error) {
	if o.Source != nil {
		return o.Source, nil
	}
	if o.Shared && (o.SDSSocket != "" || o.CertDir != "" || o.OutputDir != "") {
		return nil, errors.New("SDS_SOCKET, CERT_DIR and OUTPUT_CERTS hold one identity, so they need PROXY_MODE=dedicated")
	}
	if !o.Shared {
		if o.SDSSocket == "" && listening(defaultSDSSocket) {
			o.SDSSocket = defaultSDSSocket
		}
		if _, err := os.Stat(filepath.Join(defaultCertDir, chainFile)); o.CertDir == "" && err == nil {
			o.CertDir = defaultCertDir
		}
	}
	switch {
	case o.SDSSocket != "":
		log.Info("certificates come from an SDS server", "socket", o.SDSSocket)
		return &sdsSource{socket: o.SDSSocket, log: log}, nil
	case o.CertDir != "":
		log.Info("certificates come from files", "dir", o.CertDir)
		return newFileSource(o.CertDir), nil
	}
	if err := o.CA.Check(); err != nil {
		return nil, fmt.Errorf("CA_ADDRESS: %w", err)
	}
	ca := &caSource{conn: o.CA, impersonate: o.Shared, ttl: o.TTL}
	if o.OutputDir != "" {
		return newDiskSource(ca, o.OutputDir, log)
	}
	return ca, nil
}

func listening(socket string) bool {
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err == nil {
		conn.Close()
	}
	return err == nil
}
