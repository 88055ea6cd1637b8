package ztunnelapi_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"

	"github.com/ambientd/ambientd/ztunnelapi"
)

type printer struct{}

func (printer) AddWorkload(w ztunnelapi.Workload, netns *os.File) error {
	// A real proxy opens its listeners in netns.
	fmt.Printf("serving %s/%s\n", w.Namespace, w.Name)
	return netns.Close()
}

func (printer) DeleteWorkload(uid string)       { fmt.Println("stopped", uid) }
func (printer) RetainWorkloads(map[string]bool) {}

func Example() {
	dir, err := os.MkdirTemp("", "zds")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "ztunnel.sock")

	agent := ztunnelapi.NewServer(ztunnelapi.ServerConfig{Path: socket})
	proxy := ztunnelapi.NewClient(ztunnelapi.ClientConfig{Path: socket, Handler: printer{}})

	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for _, run := range []func(context.Context) error{agent.Run, proxy.Run} {
		running.Go(func() {
			if err := run(ctx); err != nil {
				log.Fatal(err)
			}
		})
	}
	<-proxy.Synced()

	netns, err := os.Open("/proc/self/ns/net")
	if err != nil {
		log.Fatal(err)
	}
	defer netns.Close()
	pod := ztunnelapi.Workload{UID: "4f1c", Name: "web", Namespace: "shop", ServiceAccount: "default"}
	if err := agent.Add(ctx, pod, netns); err != nil {
		log.Fatal(err)
	}
	if err := agent.Delete(ctx, pod.UID); err != nil {
		log.Fatal(err)
	}
	// Output:
	// serving shop/web
	// stopped 4f1c
}
