//go:build !linux

package manifests

import "os"

// excludeWriters needs file leases, which only Linux has.
func excludeWriters(*os.File) (release func(), err error) { return func() {}, nil }
