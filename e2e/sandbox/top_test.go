package sandbox_test

import (
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func unexpectedOutput(r harness.Result) error {
	return fmt.Errorf("status %d:\n%s%s", r.Status, r.Stdout, r.Stderr)
}

func TestTopAndGraphMarkEachPairAndCountItOnce(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Namespace("old", false) +
		harness.Pod("shop/web", "node-1") + harness.Pod("shop/ads", "node-1") + harness.Pod("old/cron", "node-1") + harness.Pod("shop/db", "node-2") + `---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {namespace: shop, name: no-ads}
spec: {action: DENY, rules: [{from: [{source: {principals: [cluster.local/ns/shop/sa/ads]}}]}]}
`})
	m.Echo("shop/db", 8080)
	db := m.Addr("shop/db", 8080)
	for _, from := range []string{"shop/web", "old/cron"} {
		if err := harness.Exchange(m.Dial(from, db), 1, 1000); err != nil {
			t.Fatal(err)
		}
	}
	if m.Ping("shop/ads", db) == nil {
		t.Fatal("the policy let shop/ads in")
	}
	table := regexp.MustCompile(`^SOURCE.*\nold/cron +shop/db +plaintext +[01] +1 .*\nshop/ads +shop/db +denied +0 +1 .*\nshop/web +shop/db +mTLS +[01] +1 .*\n$`)
	m.Eventually("top to show three pairs", func() error {
		if got := m.TryCtl("top", "-A", "--interval=100ms"); !table.MatchString(got.Stdout) {
			return unexpectedOutput(got)
		}
		return nil
	})
	if dot := m.Ctl("graph", "-n", "old", "-o", "dot"); !strings.Contains(dot, `"old/cron" -> "shop/db" [label="plaintext"`) || strings.Contains(dot, "web") {
		t.Errorf("the graph of one namespace is:\n%s", dot)
	}
	var svg struct {
		Edges []string `xml:"g>text"`
	}
	if err := xml.Unmarshal([]byte(m.Ctl("graph", "-A")), &svg); err != nil || !slices.Equal(svg.Edges, []string{"plaintext ", "denied ", "mTLS "}) {
		t.Errorf("the SVG has the edges %v: %v", svg.Edges, err)
	}
}

func TestTopShowsTheRatesOfOpenConnectionsInTheirDirection(t *testing.T) {
	t.Parallel()
	m := harness.Up(t, harness.Options{Manifests: shopWithDatabase()})
	// The destination's proxy reports the first pair, and only the source's the second.
	for _, server := range []string{"shop/db", "legacy/billing"} {
		m.Serve(server, 7000, func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) })
		conn := m.Dial("shop/web", m.Addr(server, 7000))
		m.Eventually("a rate towards "+server, func() error {
			stop := setup.Start(t, func(ctx context.Context) error {
				for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
					if _, err := conn.Write(make([]byte, 1000)); err != nil {
						return err
					}
				}
				return nil
			})
			defer stop()
			var flows []traffic.Flow
			err := json.Unmarshal([]byte(m.Ctl("top", "-n", "shop", "--interval=300ms", "-o", "json")), &flows)
			if err != nil || !slices.ContainsFunc(flows, func(f traffic.Flow) bool {
				return f.Destination == server && f.Open == 1 && f.UpRate > 0 && f.BytesDown == 0 && f.ConnectionRate == 0
			}) {
				return errors.Join(err, fmt.Errorf("the flows are %+v", flows))
			}
			return nil
		})
	}
}
