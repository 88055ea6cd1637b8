// Package xds names the resources that a proxy discovers over delta xDS.
//
// The messages are in the workload and security packages, and the two ends of
// the stream are in client and server. `make generate` rebuilds the messages.
package xds

// The type URLs of the two resource types.
const (
	// AddressType carries a workload.Address, named by the workload's UID or
	// by the service's namespace/hostname.
	AddressType = "type.googleapis.com/istio.workload.Address"
	// AuthorizationType carries a security.Authorization, named namespace/name.
	AuthorizationType = "type.googleapis.com/istio.security.Authorization"
)
