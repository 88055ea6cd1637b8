package live

import (
	"encoding/json"
	"net/netip"
	"time"
)

// Dump is the part of a config dump that our proxy and ztunnel write alike.
type Dump struct {
	Workloads    []Workload    `json:"workloads"`
	Services     []Service     `json:"services"`
	Policies     []Policy      `json:"policies"`
	Certificates []Certificate `json:"certificates"`
	// Pods are those that the proxy serves, by UID.
	Pods    map[string]ServedPod `json:"workloadState"`
	Config  json.RawMessage      `json:"config"`
	Version struct {
		// Product is "ambientd", or empty for ztunnel.
		Product string `json:"product"`
		Version string `json:"version"`
	} `json:"version"`
}

// Workload is a pod or an entry.
type Workload struct {
	UID            string       `json:"uid"`
	Namespace      string       `json:"namespace"`
	Name           string       `json:"name"`
	WorkloadName   string       `json:"workloadName"`
	Node           string       `json:"node"`
	ServiceAccount string       `json:"serviceAccount"`
	TrustDomain    string       `json:"trustDomain"`
	IPs            []netip.Addr `json:"workloadIps"`
	// Protocol is HBONE or TCP.
	Protocol string   `json:"protocol"`
	Status   string   `json:"status"`
	Waypoint Gateway  `json:"waypoint"`
	Policies []string `json:"authorizationPolicies"`
	Services []string `json:"services"`
}

// Gateway is a waypoint. Its Destination is empty if there is none.
type Gateway struct {
	Destination string `json:"destination"`
}

// Service is a Service, or one host of a ServiceEntry.
type Service struct {
	Namespace string            `json:"namespace"`
	Name      string            `json:"name"`
	Hostname  string            `json:"hostname"`
	VIPs      []string          `json:"vips"`
	Ports     map[string]uint16 `json:"ports"`
	Waypoint  Gateway           `json:"waypoint"`
	// Endpoints are by workload UID.
	Endpoints map[string]struct {
		Ports map[string]uint16 `json:"port"`
	} `json:"endpoints"`
}

// Policy is an authorization policy as a proxy holds it.
type Policy struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Scope     string `json:"scope"`
	Action    string `json:"action"`
	DryRun    bool   `json:"dryRun"`
	// Rules are only ever compared, so they stay as JSON decodes them.
	Rules []any `json:"rules"`
}

// Certificate is the state of one identity.
type Certificate struct {
	Identity string `json:"identity"`
	// State is Available, Initializing, or "Unavailable: " and why.
	State string `json:"state"`
	// Chain starts with the leaf.
	Chain []Validity `json:"certChain"`
	Roots []Validity `json:"rootCerts"`
}

// Validity is the lifetime of one certificate.
type Validity struct {
	Serial    string    `json:"serialNumber"`
	NotBefore time.Time `json:"validFrom"`
	NotAfter  time.Time `json:"expirationTime"`
}

// ServedPod is a pod in which a proxy listens.
type ServedPod struct {
	// State is Up or Pending.
	State string `json:"state"`
	Info  struct {
		Namespace      string `json:"namespace"`
		Name           string `json:"name"`
		ServiceAccount string `json:"serviceAccount"`
	} `json:"info"`
	Connections struct {
		Inbound  []Connection `json:"inbound"`
		Outbound []Connection `json:"outbound"`
	} `json:"connections"`
}

// Connection is an open connection.
type Connection struct {
	Source   string `json:"src"`
	Original string `json:"originalDst"`
	Actual   string `json:"actualDst"`
	Protocol string `json:"protocol"`
}
