// Package version tells which build of ambientd is running.
package version

import "runtime/debug"

// stamped is set by the linker in builds that the Makefile makes.
var stamped string

// String returns the release name, or else the module version that the Go
// toolchain recorded, or else "dev".
func String() string {
	if stamped != "" {
		return stamped
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}

// imageTag is set by "make dist".
var imageTag string

// ImageTag returns the tag of the image that was released with this program,
// or "" if it is not part of a release.
func ImageTag() string { return imageTag }
