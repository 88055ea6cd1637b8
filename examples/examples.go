// Package examples holds manifests for the sandbox.
package examples

import "embed"

// Files has one directory of manifests for each example.
//
//go:embed shop
var Files embed.FS
