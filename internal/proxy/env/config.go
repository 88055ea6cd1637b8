// Package env reads the proxy's settings from the environment. The
// variables are ztunnel's, so its chart can start this proxy, plus a few more.
package env

import (
	"net/netip"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/proxy/flows"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
)

// Config is all of the proxy's settings. Its JSON form is in the config dump,
// so a field that can hold a secret is left out of it.
type Config struct {
	// Dedicated serves one Workload, in the proxy's own network namespace.
	Dedicated bool
	Workload  Workload
	// Self is the proxy's own pod. Parts of it may be empty.
	Self Workload

	Node, InstanceIP, Network, Cluster string
	ClusterDomain, TrustDomain         string

	// AgentSocket is where the node agent serves ZDS.
	AgentSocket string
	// HandoverSocket is where proxies on one node meet, or empty for no handover.
	HandoverSocket string
	// Proxy is false if only DNS is served.
	Proxy   bool
	Workers int
	// DrainTime is how long connections may outlive the order to exit.
	DrainTime time.Duration
	// WorkloadWait is how long a connection is held for its pod's record,
	// certificate and policies.
	WorkloadWait time.Duration

	AdminPort, MetricsPort, HealthPort uint16

	Decisions mesh.Options
	Sockets   Sockets
	Tunnels   Tunnels
	Limits    Limits
	DNS       DNS

	// XDS has no Address if discovery is off.
	XDS controlconn.Options `json:"-"`
	CA  controlconn.Options `json:"-"`
	// Metadata is sent to the xDS server. Its values are any JSON.
	Metadata     map[string]any `json:"-"`
	Certificates Certificates

	Log     telemetry.LogOptions
	Traffic telemetry.TrafficOptions
	Flows   flows.Options
	// LogPolicyDecisions logs authorization decisions at info instead of debug.
	LogPolicyDecisions bool

	// Warnings name the variables that are set but have no effect.
	Warnings []string
}

// Workload names a pod or a virtual machine.
type Workload struct{ Namespace, Name, ServiceAccount string }

// Sockets are the options of the sockets in a pod.
type Sockets struct {
	IPv6      bool
	ReusePort bool
	// Mark exempts a socket from capture. 0 sets none.
	Mark           int
	OriginalSource Requirement

	Keepalive                        bool
	KeepaliveTime, KeepaliveInterval time.Duration
	KeepaliveRetries                 int
	// UserTimeout is TCP_USER_TIMEOUT, or 0.
	UserTimeout time.Duration
}

// Requirement says whether a kernel feature is used.
type Requirement string

// The requirements.
const (
	IfPossible Requirement = "auto"
	Required   Requirement = "true"
	Disabled   Requirement = "false"
)

// Tunnels are the HBONE settings.
type Tunnels struct {
	MaxStreams          int
	IdleTimeout, MaxAge time.Duration

	StreamWindow, ConnectionWindow, FrameSize int

	// PostQuantum allows only the X25519MLKEM768 key exchange.
	PostQuantum bool
	// Baggage is false if baggage is neither read nor sent in responses.
	Baggage bool
}

// DNS are the DNS proxy's settings.
type DNS struct {
	Enabled bool
	// Address is invalid for localhost, in each family that the pod has.
	Address netip.Addr
	Port    uint16
	// PreferredNamespace breaks ties between services with one hostname.
	PreferredNamespace string
}

// Certificates says where certificates come from, besides the CA.
type Certificates struct {
	TTL       time.Duration
	CRLPath   string
	Dir       string
	SDSSocket string
	OutputDir string
}
