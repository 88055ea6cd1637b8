package admin_test

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
)

func dumpText(t *testing.T) string {
	t.Helper()
	var w workload.Workload
	var s workload.Service
	var p security.Authorization
	err := errors.Join(
		prototext.Unmarshal([]byte(`uid: "u" name: "db-1" namespace: "shop" service_account: "db" addresses: "\x0a\0\0\x02"
			tunnel_protocol: HBONE node: "n1" workload_type: POD locality {zone: "z"} application_tunnel {protocol: PROXY port: 15088}
			services {key: "shop/db.example" value {ports {service_port: 80 target_port: 8080}}}`), &w),
		prototext.Unmarshal([]byte(`name: "db" namespace: "shop" hostname: "db.example" ports {service_port: 80} ip_families: DUAL
			addresses {address: "\x0a\x60\0\x01"} addresses {address: "\xc0\0\x02\0" length: 24}
			waypoint {hostname {namespace: "shop" hostname: "wp.example"} hbone_mtls_port: 15008}
			load_balancing {mode: FAILOVER routing_preference: [NETWORK, ZONE]}`), &s),
		prototext.Unmarshal([]byte(`name: "strict" namespace: "shop" scope: WORKLOAD_SELECTOR action: DENY groups {rules {matches {
			not_principals {presence {}} namespaces {prefix: "a"} source_ips {address: "\x0a\0\0\0" length: 8}
			destination_ports: 80 service_accounts {namespace: "a" service_account: "b"}}}}`), &p))
	opts := options(t)
	opts.Store.Update(func(tx *mesh.Tx) {
		err = errors.Join(err, tx.PutWorkload("", &w), tx.PutService("", &s), tx.PutPolicy("", &p))
	})
	if err != nil {
		t.Fatal(err)
	}
	adminPort, _, _ := serve(t, opts)
	return expect(t, adminPort, "GET /config_dump", 200, "")
}

func TestConfigDumpHasZtunnelsShape(t *testing.T) {
	text := dumpText(t)
	var got, want map[string]any
	if err := errors.Join(json.Unmarshal([]byte(text), &got), json.Unmarshal([]byte(`{
		"workloads": [{"uid": "u", "name": "db-1", "namespace": "shop", "workloadIps": ["10.0.0.2"], "protocol": "HBONE",
			"serviceAccount": "db", "trustDomain": "cluster.local", "workloadType": "pod", "clusterId": "Kubernetes", "node": "n1",
			"networkMode": "Standard", "status": "Healthy", "capacity": 1, "locality": {"region": "", "zone": "z", "subzone": ""},
			"applicationTunnel": {"protocol": "PROXY", "port": 15088}, "services": ["shop/db.example"]}],
		"services": [{"name": "db", "namespace": "shop", "hostname": "db.example", "vips": ["/10.96.0.1"],
			"cidrVips": [{"network": "", "cidr": "192.0.2.0/24"}], "ports": {"80": 0}, "subjectAltNames": [],
			"endpoints": {"u": {"workloadUid": "u", "port": {"80": 8080}, "status": "Healthy"}},
			"waypoint": {"destination": "shop/wp.example", "hboneMtlsPort": 15008}, "ipFamilies": "Dual", "canonical": false, "visibility": "Public",
			"loadBalancer": {"mode": "Failover", "routingPreferences": ["Network", "Zone"], "healthPolicy": "OnlyHealthy"}}],
		"policies": [{"name": "strict", "namespace": "shop", "scope": "WorkloadSelector", "action": "Deny", "dryRun": false, "rules": [[[{
			"notPrincipals": [{"Presence": []}], "namespaces": [{"Prefix": "a"}], "sourceIps": ["10.0.0.0/8"],
			"destinationPorts": [80], "serviceAccounts": [{"namespace": "a", "serviceAccount": "b"}]}]]]}],
		"workloadState": {"uid": {"state": "Up", "info": {"name": "db-1", "namespace": "shop", "serviceAccount": "db"}, "connections": {
			"inbound": [], "outbound": [{"src": "10.0.0.2:4000", "originalDst": "10.96.0.1:80", "actualDst": "10.0.0.2:15008", "protocol": "HBONE"}]}}}
	}`), &want)); err != nil {
		t.Fatal(err)
	}
	for key := range want {
		if diff := cmp.Diff(want[key], got[key]); diff != "" {
			t.Errorf("%s (-want +got):\n%s", key, diff)
		}
	}
	if strings.Contains(text, "hunter2") {
		t.Error("the dump holds the token")
	}
}

func TestIstioctlReadsTheConfigDump(t *testing.T) {
	istioctl := os.Getenv("ISTIOCTL_BIN")
	if istioctl == "" {
		t.Skip("set ISTIOCTL_BIN to test against istioctl")
	}
	dir := t.TempDir()
	file, kubeconfig := filepath.Join(dir, "dump.json"), filepath.Join(dir, "kubeconfig")
	// istioctl wants a cluster even with --file, so it gets one of this test's ports.
	unused, _, _ := serve(t, options(t))
	cluster := `{"apiVersion": "v1", "kind": "Config", "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
		"clusters": [{"name": "c", "cluster": {"server": "http://` + unused.Addr().String() + `"}}]}`
	if err := errors.Join(os.WriteFile(file, []byte(dumpText(t)), 0o600), os.WriteFile(kubeconfig, []byte(cluster), 0o600)); err != nil {
		t.Fatal(err)
	}
	for command, want := range map[string]string{
		"workloads":    "shop db-1 10.0.0.2 n1 None HBONE",
		"services":     "shop db 10.96.0.1 NA 1/1",
		"policies":     "shop strict Deny WorkloadSelector",
		"certificates": "spiffe://cluster.local/ns/shop/sa/db Leaf Available true ff",
		"connections":  "db-1.shop Outbound db-1.shop:4000 db-1.shop:15008 db.example:80 HBONE",
	} {
		cmd := exec.CommandContext(t.Context(), istioctl, "ztunnel-config", command, "--file", file)
		cmd.Env = []string{"HOME=" + dir, "KUBECONFIG=" + kubeconfig}
		out, err := cmd.CombinedOutput()
		if err != nil || !strings.Contains(strings.Join(strings.Fields(string(out)), " "), want) {
			t.Errorf("%s: %v, want %q in\n%s", command, err, want, out)
		}
	}
}
