package ztunnelapi

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
)

// startZtunnel runs Istio's proxy with no control plane, in a namespace of its own.
func startZtunnel(t *testing.T, socket string) (kill func()) {
	cmd := exec.Command(os.Getenv("ZTUNNEL_BIN"), "proxy")
	var log bytes.Buffer
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.TempDir(), &log, &log
	cmd.Env = []string{
		"INPOD_UDS=" + socket, "XDS_ADDRESS=", "LOCAL_XDS={workloads: [], services: [], policies: []}",
		"CA_ADDRESS=https://127.0.0.1:15012", "CA_ROOT_CA=SYSTEM", "ZTUNNEL_WORKER_THREADS=1",
	}
	nstest.Do(t, nstest.New(t), cmd.Start)
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(func() {
		kill()
		if t.Failed() {
			t.Log(log.String())
		}
	})
	return kill
}

func listensForHBONE(t *testing.T, pod *netns.NS) bool {
	conn, err := nstest.Dial(t.Context(), pod, "tcp", "127.0.0.1:15008")
	if err == nil {
		conn.Close()
	} else if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.ECONNRESET) {
		t.Fatal(err)
	}
	return err == nil
}

func TestRealZtunnelFollowsTheServer(t *testing.T) {
	if os.Getenv("ZTUNNEL_BIN") == "" {
		t.Skip("set ZTUNNEL_BIN to Istio's ztunnel")
	}
	path := socketPath(t)
	kept, dead, late, clashing := nstest.New(t), nstest.New(t), nstest.New(t), nstest.New(t)
	s := NewServer(ServerConfig{Path: path, Timeout: patience})
	stop := background(t, s.Run)
	startZtunnel(t, path)
	expect.Eventually(t, "ztunnel has its snapshot", s.Synced)
	expect.NoError(t, s.Add(t.Context(), workload("kept"), kept.File()))
	expect.NoError(t, s.Add(t.Context(), workload("dead"), dead.File()))
	if !listensForHBONE(t, kept) || !listensForHBONE(t, dead) {
		t.Fatal("ztunnel acknowledged a pod that it does not listen in")
	}
	nstest.Listen(t, clashing, ":15001")
	if _, refused := errors.AsType[*RefusedError](s.Add(t.Context(), workload("clashing"), clashing.File())); !refused {
		t.Fatal("a pod whose port is taken was not refused")
	}

	stop()
	s = NewServer(ServerConfig{Path: path, Timeout: patience})
	s.Keep("kept")
	background(t, s.Run)
	expect.Eventually(t, "the next agent's snapshot stops the dead pod", func() bool { return s.Synced() && !listensForHBONE(t, dead) })
	if !listensForHBONE(t, kept) {
		t.Fatal("the kept pod lost its listener")
	}

	killNewer := startZtunnel(t, path)
	expect.Eventually(t, "a second ztunnel connects", func() bool { return s.Proxies() == 2 })
	expect.NoError(t, s.Add(t.Context(), workload("late"), late.File()))
	killNewer()
	expect.Eventually(t, "the survivor takes over the pod", func() bool { return s.Proxies() == 1 && s.Served("late") == nil })
	if !listensForHBONE(t, late) {
		t.Fatal("the survivor does not listen in the pod")
	}
	expect.NoError(t, s.Delete(t.Context(), "late"))
	expect.Eventually(t, "the deleted pod's listener closes", func() bool { return !listensForHBONE(t, late) })
}
