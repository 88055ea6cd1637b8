// Command lab starts a cluster that outlives it, to work in by hand or to run
// tests on again and again. DIR/lab.sh then runs commands in it and takes it down.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"

	"github.com/ambientd/ambientd/e2e/lab"
)

func main() {
	opts := lab.Options{Keep: true}
	flag.BoolVar(&opts.APIOnly, "api-only", false, "start only etcd and the API server")
	flag.StringVar(&opts.ProxyMode, "proxy-mode", "nftables", "kube-proxy's mode: nftables or iptables")
	flag.StringVar((*string)(&opts.Platform), "platform", "", "the nodes' runtime and pod network, such as crio+flannel")
	flag.StringVar(&opts.Dir, "dir", "", "the state directory to create (default: a temporary one)")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	c, err := lab.Start(ctx, opts)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	fmt.Printf("%[1]s/lab.sh kubectl get nodes\nAMBIENTD_E2E_LAB=%[1]s make e2e\n%[1]s/lab.sh down\n", c.Dir)
}
