package cniserver_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"

	"github.com/containernetworking/cni/pkg/skel"

	"github.com/ambientd/ambientd/cniserver"
)

type agent struct{}

func (agent) Add(_ context.Context, s cniserver.Sandbox) error {
	fmt.Printf("capturing %s/%s at %v\n", s.PodNamespace, s.PodName, s.IPs)
	return nil
}

func (agent) Del(context.Context, cniserver.Sandbox) error             { return nil }
func (agent) Check(context.Context, cniserver.Sandbox) error           { return nil }
func (agent) GC(context.Context, string, []cniserver.Attachment) error { return nil }
func (agent) Status(context.Context) error                             { return nil }

func Example() {
	dir, err := os.MkdirTemp("", "cni")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "cni.sock")

	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() {
		if err := cniserver.NewServer(cniserver.ServerConfig{Path: socket, Handler: agent{}}).Run(ctx); err != nil {
			log.Fatal(err)
		}
	})

	// A plugin's main passes these commands to skel.PluginMainFuncs, which takes
	// the arguments from the container runtime.
	err = cniserver.Plugin(io.Discard).Add(&skel.CmdArgs{
		ContainerID: "9b2e",
		Netns:       filepath.Join(dir, "netns"),
		IfName:      "eth0",
		Args:        "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web",
		StdinData: fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "pods", "agent_socket": %q,
			"prevResult": {"ips": [{"address": "10.0.0.2/24"}]}}`, socket),
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: capturing shop/web at [10.0.0.2]
}
