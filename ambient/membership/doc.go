// Package membership decides which pods belong in the mesh.
//
// The decision is a pure function of a pod, its namespace and the agent's
// settings. The package does no I/O and builds on every platform, so a tool
// can reach the same verdict as the agent without running on a node.
package membership
