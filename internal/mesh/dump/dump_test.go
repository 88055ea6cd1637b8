package dump

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"

	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/mesh/xds/security"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func shop(t *testing.T) *mesh.Snapshot {
	t.Helper()
	var db, bare workload.Workload
	var s workload.Service
	var p security.Authorization
	err := errors.Join(
		prototext.Unmarshal([]byte(`uid: "u" name: "db-1" namespace: "shop" service_account: "db" addresses: "\x0a\0\0\x02" tunnel_protocol: HBONE
			services {key: "shop/db.example" value {ports {service_port: 80 target_port: 8080}}}`), &db),
		prototext.Unmarshal([]byte(`uid: "v" name: "far" namespace: "shop" hostname: "far.example"`), &bare),
		prototext.Unmarshal([]byte(`name: "db" namespace: "shop" hostname: "db.example" ports {service_port: 80} addresses {address: "\x0a\x60\0\x01"}
			waypoint {hostname {namespace: "shop" hostname: "wp.example"} hbone_mtls_port: 15008}`), &s),
		prototext.Unmarshal([]byte(`name: "strict" namespace: "shop" scope: NAMESPACE action: DENY groups {rules {matches {
			not_principals {presence {}} namespaces {prefix: "a"}}}}`), &p))
	store := mesh.NewStore()
	store.Update(func(tx *mesh.Tx) {
		err = errors.Join(err, tx.PutWorkload("", &db), tx.PutWorkload("", &bare), tx.PutService("", &s), tx.PutPolicy("", &p))
	})
	expect.NoError(t, err)
	return store.Snapshot()
}

func differences(t *testing.T, snapshot *mesh.Snapshot, text string) string {
	t.Helper()
	var held Dump
	expect.NoError(t, json.Unmarshal([]byte(text), &held))
	return strings.Join(Differences(Of(snapshot).Records(), held.Records(), func(Record) bool { return true }), "; ")
}

func TestAWrittenDumpDiffersFromItsSnapshotOnlyWhereItIsChanged(t *testing.T) {
	snapshot := shop(t)
	var text bytes.Buffer
	expect.NoError(t, Write(&text, snapshot, Local{}))
	for _, c := range []struct{ old, new, want string }{
		{"", "", ""},
		{`"HBONE"`, `"TCP"`, "has another version of workload shop/db-1"},
		{"8080", "8081", "has another version of service shop/db"},
		{"wp.example", "other.example", "has another version of service shop/db"},
		{`"Prefix"`, `"Suffix"`, "has another version of policy shop/strict"},
		{`"strict"`, `"old"`, "lacks policy shop/strict; still has policy shop/old"},
	} {
		expect.Equal(t, "the differences", differences(t, snapshot, strings.Replace(text.String(), c.old, c.new, 1)), c.want)
	}
}

// ztunnel leaves out other fields than we do, writes null for some, and has fields that we lack.
func TestZtunnelsSpellingMakesNoDifference(t *testing.T) {
	expect.Equal(t, "the differences", differences(t, shop(t), `{
		"workloads": [
			{"workloadIps": [], "protocol": "TCP", "uid": "v", "name": "far", "namespace": "shop", "serviceAccount": "default", "status": "Healthy"},
			{"workloadIps": ["10.0.0.2"], "protocol": "HBONE", "uid": "u", "name": "db-1", "namespace": "shop", "serviceAccount": "db",
				"status": "Healthy", "applicationTunnel": {"protocol": "PROXY", "port": null}}],
		"services": [{"name": "db", "namespace": "shop", "hostname": "db.example", "vips": ["/10.96.0.1"], "ports": {"80": 0},
			"endpoints": {"u": {"workloadUid": "u", "port": {"80": 8080}, "status": "Healthy"}},
			"waypoint": {"destination": "shop/wp.example", "hboneMtlsPort": 15008}}],
		"policies": [{"name": "strict", "namespace": "shop", "scope": "Namespace", "action": "Deny",
			"rules": [[[{"namespaces": [{"Prefix": "a"}], "notPrincipals": [{"Presence": []}]}]]]}],
		"workloadState": {"uid": {"state": "Up", "connections": {"inbound": [{"src": "[::1]:1", "originalDst": null, "actualDst": "[::1]:2"}]}}},
		"staticConfig": {}, "version": {"version": "1.31", "rustVersion": "1"}}`), "")
}

func TestWriteReturnsTheWritersError(t *testing.T) {
	reader, writer := io.Pipe()
	reader.Close()
	expect.Error(t, Write(writer, shop(t), Local{}), io.ErrClosedPipe.Error())
}
