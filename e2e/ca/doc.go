// Package ca tests the CA, and the proxy's clients of it, against a real API server. Its tests need the build tag e2e.
package ca
