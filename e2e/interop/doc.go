// Package interop runs the table of traffic scenarios with ambient-proxy under
// Istio's control plane and node agent. The pods are a sandbox's, and a real API
// server holds a copy of their manifests.
package interop
