// Package e2e tests ambientd on real Kubernetes, from its chart and its image.
// The tests have the build tag e2e; `make e2e` runs them.
package e2e
