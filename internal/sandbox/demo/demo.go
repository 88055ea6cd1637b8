// Package demo shows the mesh's main job in a sandbox. Every fact that it prints
// is something that it has just observed, and it fails if it observes otherwise.
package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/ambientd/ambientd/examples"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/sys/promtext"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

const (
	client = "shop/web"
	server = "shop/db"
	label  = "istio.io/dataplane-mode: ambient"

	httpPort = 8080
	bulkPort = 8081

	timeout = 3 * time.Minute
)

// Options says how to run the demo.
type Options struct {
	Backend string
	Proxy   sandbox.Program
	Out     io.Writer
}

type demo struct {
	Options
	sandbox *sandbox.Sandbox
	// tasks serve inside the pods, and end with the context.
	tasks sync.WaitGroup
	step  int

	manifests string
	web, db   sandbox.Pod
	tap       *sandbox.Tap
	early     *httpConn
}

// Run runs the demo in a sandbox of its own, and leaves nothing behind.
func Run(ctx context.Context, options Options) (err error) {
	// A reader that stops early, such as head, must not keep the demo from clearing up.
	signal.Ignore(syscall.SIGPIPE)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	dir, err := os.MkdirTemp("", "ambientd-demo-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	d := &demo{Options: options, manifests: filepath.Join(dir, "manifests")}
	shop, err := fs.Sub(examples.Files, "shop")
	if err != nil {
		return err
	}
	if err := os.CopyFS(d.manifests, shop); err != nil {
		return err
	}

	began := time.Now()
	d.heading("Start two nodes, each with an agent and a proxy")
	d.sandbox, err = sandbox.Up(ctx, sandbox.Config{
		StateDir: filepath.Join(dir, "state"), Manifests: d.manifests, Backend: d.Backend, Proxy: d.Proxy, Attached: true,
	})
	if err != nil {
		return err
	}
	err = d.show(ctx)
	cancel()
	d.tasks.Wait()
	if err := errors.Join(err, d.sandbox.Down(context.WithoutCancel(ctx))); err != nil {
		return err
	}
	fmt.Fprintf(d.Out, "\nDone in %.1f s. The sandbox is gone; \"ambientctl sandbox up\" makes one that stays.\n", time.Since(began).Seconds())
	return nil
}

func (d *demo) show(ctx context.Context) error {
	for _, step := range []func(context.Context) error{
		d.showPods, d.showPlaintext, d.enroll, d.showTunnel, d.showIdentities, d.showEarlyConnection, d.showThroughput,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (d *demo) showPods(ctx context.Context) error {
	info, err := d.sandbox.Info(ctx)
	if err != nil {
		return err
	}
	d.web, _ = info.Pod(client)
	d.db, _ = info.Pod(server)
	for _, pod := range []sandbox.Pod{d.web, d.db} {
		d.fact(pod.Name, "%s on %s", pod.IPs[0], pod.Node)
	}
	if d.tap, err = d.sandbox.Tap(ctx, "node/"+d.web.Node); err != nil {
		return err
	}
	d.closeAtEnd(ctx, d.tap)
	return d.serveOrders(ctx)
}

func (d *demo) showPlaintext(ctx context.Context) (err error) {
	d.heading("Without the mesh, a request can be read between the nodes")
	if d.early, err = d.dialOrders(ctx); err != nil {
		return err
	}
	if _, err := d.early.order(); err != nil {
		return err
	}
	segments, err := d.tap.Segments()
	if err != nil {
		return err
	}
	for _, segment := range segments {
		if bytes.Contains(segment.Payload, []byte(secret)) {
			line, _, _ := bytes.Cut(segment.Payload, []byte("\r"))
			d.fact("on the wire", "%s -> %s", segment.From, segment.To)
			d.fact("", "%s", d.paint(red, printable(line)))
			return nil
		}
	}
	return errors.New("the request was not seen on the wire")
}

func (d *demo) enroll(ctx context.Context) error {
	d.heading("Label the namespace")
	path := filepath.Join(d.manifests, "namespace.yaml")
	manifest, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	began := time.Now()
	if err := os.WriteFile(path, bytes.Replace(manifest, []byte("# "+label), []byte(label), 1), 0o644); err != nil {
		return err
	}
	d.fact("shop", "%s", label)
	if err := await(ctx, "the pods to be enrolled", func(ctx context.Context) (bool, error) {
		info, err := d.sandbox.Info(ctx)
		if err != nil {
			return false, err
		}
		web, _ := info.Pod(client)
		db, _ := info.Pod(server)
		return web.Enrolled && db.Enrolled, nil
	}); err != nil {
		return err
	}
	if err := d.sandbox.Sync(ctx); err != nil {
		return err
	}
	d.fact("enrolled", "both pods, %d ms later", time.Since(began).Milliseconds())
	return nil
}

func (d *demo) showTunnel(ctx context.Context) error {
	d.heading("The same request now travels in a mutual TLS tunnel")
	if _, err := d.tap.Segments(); err != nil {
		return err
	}
	conn, err := d.dialOrders(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	answer, err := conn.order()
	if err != nil {
		return err
	}
	segments, err := d.tap.Segments()
	if err != nil {
		return err
	}
	tunnel := netip.AddrPortFrom(d.db.IPs[0], wellknown.HBONEPort)
	var wire []byte
	var shown sandbox.Segment
	for _, segment := range segments {
		if segment.From == tunnel || segment.To == tunnel {
			wire = append(wire, segment.Payload...)
		}
		if segment.To == tunnel && len(segment.Payload) >= len(request) {
			shown = segment
		}
		if bytes.Contains(segment.Payload, []byte(secret)) {
			return fmt.Errorf("the request was readable on the wire, from %s to %s", segment.From, segment.To)
		}
	}
	if shown.Payload == nil {
		return fmt.Errorf("nothing was seen going to %s", tunnel)
	}
	d.fact("on the wire", "%s -> %s", shown.From, shown.To)
	d.fact("", "%s", d.paint(green, fmt.Sprintf("% x ...", shown.Payload[:18])))
	d.fact("", "the card number is in none of the tunnel's %d bytes", len(wire))
	d.fact("the answer", "%s", answer)
	return nil
}

// showIdentities reads them from the server's proxy, which took the client's
// from the certificate that it presented.
func (d *demo) showIdentities(ctx context.Context) error {
	return await(ctx, "the server's proxy to report the connection", func(ctx context.Context) (bool, error) {
		page, err := d.sandbox.Get(ctx, "proxy/"+d.db.Node, sandbox.ProxyMetricsURL)
		seen := promtext.Parse(string(page)).Select("istio_tcp_connections_opened_total",
			"reporter=destination", "connection_security_policy=mutual_tls")
		if len(seen) == 0 {
			return false, err
		}
		d.fact("client", "%s", seen[0].Labels["source_principal"])
		d.fact("server", "%s", seen[0].Labels["destination_principal"])
		return true, nil
	})
}

func (d *demo) showEarlyConnection(context.Context) error {
	d.heading("The connection from before the label is still alive")
	answer, err := d.early.order()
	if err != nil {
		return fmt.Errorf("using the connection from before the label: %w", err)
	}
	d.fact("the answer", "%s", answer)
	return nil
}

func (d *demo) showThroughput(ctx context.Context) error {
	d.heading("Throughput of one connection through both proxies")
	// A tap would copy every packet.
	d.tap.Close()
	size, took, err := d.sendBulk(ctx, 2*time.Second)
	if err != nil {
		return fmt.Errorf("measuring the throughput: %w", err)
	}
	d.fact("measured", "%s (%d MB in %.1f s)", d.paint(green, fmt.Sprintf("%.2f Gbit/s", float64(size)*8/1e9/took.Seconds())), size/1e6, took.Seconds())
	return nil
}

func await(ctx context.Context, what string, done wait.ConditionWithContextFunc) error {
	if err := wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, done); err != nil {
		return fmt.Errorf("waiting for %s: %w", what, err)
	}
	return nil
}
