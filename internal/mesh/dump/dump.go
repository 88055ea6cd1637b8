// Package dump is the format of a proxy's /config_dump. It is ztunnel's, so
// istioctl reads what our proxy writes, and ambientctl reads either proxy.
package dump

import (
	"encoding/json"
	"net/netip"
	"time"
)

// Dump is all that a proxy holds.
type Dump struct {
	// These describe the whole mesh, so they are large and much the same on every node.
	Workloads []Workload `json:"workloads"`
	Services  []Service  `json:"services"`
	Policies  []Policy   `json:"policies"`
	Local
}

// Local is the part of a Dump that is about the proxy itself.
type Local struct {
	Certificates []Identity `json:"certificates"`
	// Pods are those that the proxy serves, by UID.
	Pods map[string]Pod `json:"workloadState"`
	// Config has a different form in each product.
	Config  json.RawMessage `json:"config"`
	Version Version         `json:"version"`
	// Disconnected is ours alone. It is empty for a proxy that does not say.
	Disconnected Disconnected `json:"disconnected,omitzero"`
}

// Disconnected names the parts that a proxy is trying to reach. It stays ready
// without them, and serves its pods with what it last heard.
type Disconnected struct {
	Agent   bool `json:"agent,omitempty"`
	Control bool `json:"control,omitempty"`
}

// Product is our proxy's name for itself. ztunnel gives none.
const Product = "ambientd"

// Version names the proxy's build.
type Version struct {
	Product string `json:"product"`
	Version string `json:"version"`
	Go      string `json:"goVersion,omitempty"`
}

// Identity is the state of one identity's certificate.
type Identity struct {
	Identity string `json:"identity"`
	// State is Available, Initializing, or Unavailable followed by the reason.
	State string `json:"state"`
	// CertChain starts with the leaf.
	CertChain []Certificate `json:"certChain"`
	RootCerts []Certificate `json:"rootCerts"`
}

// The states of an Identity.
const (
	Available    = "Available"
	Initializing = "Initializing"
	Unavailable  = "Unavailable: "
)

// Certificate is one certificate and its lifetime.
type Certificate struct {
	PEM          []byte    `json:"pem"`
	SerialNumber string    `json:"serialNumber"`
	NotBefore    time.Time `json:"validFrom"`
	NotAfter     time.Time `json:"expirationTime"`
}

// Pod is a pod in which a proxy listens.
type Pod struct {
	State       string      `json:"state"`
	Info        PodInfo     `json:"info"`
	Connections Connections `json:"connections"`
}

// Up is the State of a Pod whose listeners are open.
const Up = "Up"

// PodInfo names a pod.
type PodInfo struct {
	Name           string `json:"name"`
	Namespace      string `json:"namespace"`
	ServiceAccount string `json:"serviceAccount"`
}

// Connections are a pod's open connections.
type Connections struct {
	Inbound  []Connection `json:"inbound"`
	Outbound []Connection `json:"outbound"`
}

// Connection is one open connection.
type Connection struct {
	Source netip.AddrPort `json:"src"`
	// Original is the address that an outbound client dialled, or the host in
	// an inbound request's forwarded header.
	Original string `json:"originalDst,omitempty"`
	// Actual is the next hop, or the application.
	Actual netip.AddrPort `json:"actualDst"`
	// Protocol is a mesh.Protocol's name.
	Protocol string `json:"protocol"`
}
