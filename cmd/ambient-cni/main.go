// Command ambient-cni is the CNI plugin of ambientd. A container runtime starts
// it for every pod, so it links as little as it can.
package main

import (
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/ambientd/ambientd/cniserver"
	"github.com/ambientd/ambientd/internal/sys/version"
)

func main() {
	skel.PluginMainFuncs(cniserver.Plugin(os.Stdout), cniversion.All, "ambient-cni "+version.String())
}
