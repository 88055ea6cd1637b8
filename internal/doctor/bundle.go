package doctor

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/cluster"
	"github.com/ambientd/ambientd/internal/live"
)

// WriteBundle writes a support archive, as tar.gz. It holds only what is known
// to be free of keys and tokens: no Secret, ConfigMap, pod spec or annotation.
// What cannot be read becomes a file that says why.
func WriteBundle(ctx context.Context, w io.Writer, mesh *live.Mesh, f *Facts) error {
	zipped := gzip.NewWriter(w)
	archive := tar.NewWriter(zipped)
	var failed error
	add := func(name string, data []byte, err error) {
		if err != nil {
			name, data = name+".error", []byte(err.Error())
		}
		if failed == nil {
			failed = archive.WriteHeader(&tar.Header{Name: path.Join("ambientd", name), Mode: 0o600, Size: int64(len(data)), ModTime: f.Now})
		}
		if failed == nil {
			_, failed = archive.Write(data)
		}
	}
	addJSON := func(name string, value any, err error) {
		data, encodeErr := json.MarshalIndent(value, "", "  ")
		add(name, data, errors.Join(err, encodeErr))
	}
	file := func(in live.Instance, name string) string {
		return path.Join(string(in.Part), strings.ReplaceAll(in.Name, "/", "-"), name)
	}

	add("version.txt", []byte(f.Version+"\n"), nil)
	addJSON("findings.json", Examine(f), nil)
	addJSON("parts.json", f.Parts, nil)
	nodes := map[string]corev1.NodeSystemInfo{}
	for _, node := range f.Nodes {
		nodes[node.Name] = node.Status.NodeInfo
	}
	addJSON("nodes.json", nodes, nil)
	policies, err := cluster.List(ctx, mesh.Cluster, cluster.AuthorizationPolicies, cluster.Filter{})
	for _, policy := range policies {
		policy.Annotations, policy.ManagedFields = nil, nil
	}
	addJSON("authorizationpolicies.json", policies, err)
	for _, agent := range f.Agents {
		addJSON(file(agent.Instance, "status.json"), agent.Value, agent.Err)
	}
	for _, proxy := range f.Proxies {
		var dump live.Dump
		if proxy.Err == nil {
			dump = *proxy.Value
		}
		// ztunnel's settings can hold the headers that it sends to the CA.
		if proxy.Istio {
			dump.Config = nil
		}
		addJSON(file(proxy.Instance, "config_dump.json"), dump, proxy.Err)
	}
	for _, page := range live.Ask(ctx, slices.Concat(f.Parts.Agents, f.Parts.Proxies, f.Parts.Controls), mesh.MetricsPage) {
		add(file(page.Instance, "metrics.txt"), page.Value, page.Err)
	}
	return errors.Join(failed, archive.Close(), zipped.Close(), ctx.Err())
}
