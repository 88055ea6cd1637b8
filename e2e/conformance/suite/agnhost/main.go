// Command agnhost is Kubernetes' agnhost with only the commands that the listed
// cases use. A NetworkPolicy case starts it hundreds of times, and the whole
// program spends most of each start on API types that these commands never read.
package main

import (
	"os"

	"github.com/spf13/cobra"
	"k8s.io/kubernetes/test/images/agnhost/connect"
	"k8s.io/kubernetes/test/images/agnhost/dns"
	"k8s.io/kubernetes/test/images/agnhost/net"
	"k8s.io/kubernetes/test/images/agnhost/netexec"
	"k8s.io/kubernetes/test/images/agnhost/pause"
	"k8s.io/kubernetes/test/images/agnhost/porter"
	hostname "k8s.io/kubernetes/test/images/agnhost/serve-hostname"
	web "k8s.io/kubernetes/test/images/agnhost/test-webserver"
)

func main() {
	root := &cobra.Command{Use: "agnhost"}
	root.AddCommand(connect.CmdConnect, dns.CmdDNSServerList, dns.CmdDNSSuffix, net.CmdNet, netexec.CmdNetexec,
		pause.CmdPause, porter.CmdPorter, hostname.CmdServeHostname, web.CmdTestWebserver)
	if root.Execute() != nil {
		os.Exit(1)
	}
}
