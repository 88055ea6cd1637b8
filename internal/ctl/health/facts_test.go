package health

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// twoProxies is a mesh of two proxies, which counts the dumps that it serves.
type twoProxies struct {
	live.Access
	dumps atomic.Int32
}

func (*twoProxies) Parts(context.Context) (live.Parts, error) {
	return live.Parts{Proxies: []live.Instance{
		{Part: live.Proxy, Name: "a", Node: "a", Running: true, Ready: true}, {Part: live.Proxy, Name: "b", Node: "b", Running: true, Ready: true},
	}}, nil
}

func (*twoProxies) Log(context.Context, live.Instance, bool) ([]byte, error) { return nil, nil }

func (p *twoProxies) Get(_ context.Context, _ live.Instance, _ int, path string) ([]byte, error) {
	if path != "/config_dump" {
		return nil, nil
	}
	p.dumps.Add(1)
	return []byte(`{"workloads": [{"name": "bulk"}], "version": {"product": "ambientd", "version": "v1"},
		"certificates": [{"certChain": [{"pem": "bulk"}]}],
		"workloadState": {"uid": {"connections": {"inbound": [{"originalDst": "bulk"}]}}}}`), nil
}

func meshOf(t *testing.T, access live.Access) *live.Mesh {
	cluster, err := kube.New(kube.Config{Manifests: t.TempDir(), StateDir: t.TempDir()})
	expect.NoError(t, err)
	return &live.Mesh{Cluster: cluster, Access: access}
}

func TestDoctorDownloadsEachDumpOnceAndKeepsLittleOfIt(t *testing.T) {
	proxies := new(twoProxies)
	f, err := Gather(t.Context(), meshOf(t, proxies), "v1", nil)
	expect.NoError(t, err)
	expect.Equal(t, "downloads", proxies.dumps.Load(), 2)
	kept, err := json.Marshal(f.Proxies)
	expect.NoError(t, err)
	if strings.Contains(string(kept), "bulk") || !strings.Contains(string(kept), "v1") {
		t.Errorf("it keeps %s", kept)
	}
}

func TestABundleGetsTheWholeDumpsFromTheSameDownloads(t *testing.T) {
	proxies := new(twoProxies)
	var file bytes.Buffer
	mesh, bundle := meshOf(t, proxies), NewBundle(&file)
	expect.NoError(t, bundle.Finish(t.Context(), mesh, expect.Must(Gather(t.Context(), mesh, "v1", bundle))))
	expect.Equal(t, "downloads", proxies.dumps.Load(), 2)
	archive := expect.Must(io.ReadAll(expect.Must(gzip.NewReader(&file))))
	expect.Equal(t, "whole dumps", bytes.Count(archive, []byte(`"name": "bulk"`)), 2)
}
