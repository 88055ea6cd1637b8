package proxy

import (
	"context"
	"io"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/proxy/env"
	"github.com/ambientd/ambientd/internal/proxy/telemetry"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/ztunnelapi"
)

func TestAClientThatHasGoneNoLongerWaitsForThePodsRecord(t *testing.T) {
	config, err := env.Parse([]string{"XDS_ADDRESS=", "CA_ADDRESS=localhost:1", "WORKLOAD_WAIT_TIMEOUT=1h"})
	expect.NoError(t, err)
	logs, err := telemetry.OpenLogs(io.Discard, config.Log)
	expect.NoError(t, err)
	defer logs.Close()
	p, err := New(config, logs)
	expect.NoError(t, err)
	w, err := tunnel.NewWorker()
	expect.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = w.Run(t.Context()) })
	p.workers = append(p.workers, w)
	pod := p.newPod(ztunnelapi.Workload{UID: "uid", Name: "db", Namespace: "shop"}, nil)
	defer pod.cancel()

	pair, err := tunnel.SocketPair()
	expect.NoError(t, err)
	defer unix.Close(pair[1])
	pod.eachShard(func(sh *shard) {
		pod.keep(ticket{})
		client := ends{client: netip.MustParseAddrPort(remoteIP + ":40000"), inbound: true}
		sh.startPlaintext(&caller{ends: client, fd: pair[0], shard: sh}, false, ticket{})
		sh.first.carrier.Abort(context.Canceled)
	})
	ended := make(chan struct{})
	running.Go(func() { p.offloaded.Wait(); close(ended) })
	select {
	case <-ended:
	case <-time.After(patience):
		t.Error("the wait outlives its connection")
	}
}
