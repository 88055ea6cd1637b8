package scenario

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/hbone"
	"github.com/ambientd/ambientd/internal/sandbox"
)

const speaksHBONE = "networking.istio.io/tunnel: http"

// tellTunnel greets with a name for the tunnel that the connection came through.
func tellTunnel(request *hbone.Request, stream *hbone.Stream) {
	greetAndEcho(stream, "tunnel "+request.RemoteAddr.String())
}

func isTunnel(answer string) bool { return strings.HasPrefix(answer, "tunnel ") }

func tunnels() []scenario {
	first, second := server("first", ""), pod{name: "second", node: ServerNode, address: "first", account: "first"}
	return []scenario{{
		// The server stays up throughout, so nothing but the client's care ends the tunnel.
		name: "a tunnel serves only the workload that it was verified for", namespace: "verified",
		pods: []pod{client()},
		check: func(r *run) {
			r.serveHBONE("node/"+ServerNode, r.standInTLS("shared", time.Hour), tellTunnel)
			var previous string
			askAs := func(name, account string) string {
				r.replace(workloadEntry(name+", labels: {"+speaksHBONE+"}", "address: "+serverNodeIP+", serviceAccount: "+account))
				r.awaitDump(ClientNode, "WorkloadEntry/${ns}/"+name, true)
				if previous != "" {
					r.awaitDump(ClientNode, "WorkloadEntry/${ns}/"+previous, false)
				}
				previous = name
				return r.ask("client", serverNodeIP+":80")
			}
			original := askAs("original", "shared")
			if !isTunnel(original) {
				r.Fatalf("got %s", original)
			}
			if heir := askAs("heir", "shared"); !isTunnel(heir) || heir == original && !r.has(ZtunnelClient) {
				r.Errorf("after %s, the address's next owner got %s", original, heir)
			}
			if got := askAs("unrelated", "other"); got != refused {
				r.Errorf("an owner with another identity got %s", got)
			}
		},
	}, {
		name: "a pod that takes over an address gets its connections", namespace: "takeover",
		pods: []pod{client()}, later: []pod{first},
		check: func(r *run) {
			for _, p := range []pod{first, second} {
				r.replace(p.manifest(false))
				r.greet(p.name)
				conn := r.open("client", "${first}:8080", p.name)
				r.replace("")
				if got := readLine(conn); got != reset && (got != cleanEnd || !r.has(ztunnel)) {
					r.Errorf("a connection to the deleted pod got %s", got)
				}
			}
		},
	}, {
		name: "an expired certificate retires its tunnel and spares open connections", namespace: "expiry",
		pods: []pod{{name: "client", node: TunedNode}, outsider("brief", speaksHBONE)},
		check: func(r *run) {
			r.serveHBONE(r.pod("brief"), r.standInTLS("brief", 3*time.Second), tellTunnel)
			var tunnel string
			var open *net.TCPConn
			// On a busy machine a certificate can expire before it is checked.
			r.mesh.Eventually("a first tunnel", func() (err error) {
				if open, err = r.mesh.TryDial(r.pod("client"), r.expand("${brief}:80")); err != nil {
					return err
				}
				if tunnel = readLine(open); !isTunnel(tunnel) {
					return errors.Join(errors.New(tunnel), open.Close())
				}
				return nil
			})
			defer open.Close()
			r.mesh.Eventually("a new tunnel", func() error {
				if got := r.ask("client", "${brief}:80"); got == tunnel || !isTunnel(got) {
					time.Sleep(200 * time.Millisecond)
					return errors.New(got)
				}
				return nil
			})
			r.must(harness.Exchange(open, 1, 1000))
		},
	}, {
		name: "a dedicated proxy serves its one workload both ways", namespace: "dedicated",
		pods: []pod{client(), {name: "other", node: ClientNode}, outsider("own", speaksHBONE), server("api", "")},
		manifests: service("api", "clusterIP: ${vip}.1, selector: {name: api}") +
			authorization("known", from("serviceAccounts: [${ns}/client, ${ns}/own]")),
		prepare: func(r *run) { r.startDedicatedProxy("own") },
		calls: []call{
			{from: "client", to: "${own}:8080", want: "own"},
			{from: "other", to: "${own}:8080", want: refused},
		},
		check: func(r *run) {
			to := netip.MustParseAddr(r.expand("${vip}.1")).As4()
			conn := r.mesh.Dial(r.pod("own"), "127.0.0.1:15080")
			r.must(conn.SetDeadline(deadline()))
			for _, step := range []struct {
				send  []byte
				reply int
			}{{[]byte{5, 1, 0}, 2}, {[]byte{5, 1, 0, 1, to[0], to[1], to[2], to[3], 0, 80}, 10}} {
				_, err := conn.Write(step.send)
				r.must(err)
				_, err = io.ReadFull(conn, make([]byte, step.reply))
				r.must(err)
			}
			if got := readLine(conn); got != "api" {
				r.Errorf("through SOCKS5: %s", got)
			}
			if got := summary(r.query("own", "udp", "127.0.0.1:15053", r.question("api.${ns}.svc.cluster.local.", dns.TypeA))); got != r.expand("${vip}.1") {
				r.Errorf("its DNS answered %s", got)
			}
		},
	}}
}

// startDedicatedProxy runs ambient-proxy inside a pod that has no capture rules.
func (r *run) startDedicatedProxy(pod string) {
	log, err := os.Create(filepath.Join(r.mesh.Sandbox.StateDir(), "logs", "dedicated.log"))
	r.must(err)
	defer log.Close()
	proxy, err := r.mesh.Sandbox.Start(r.Context(), r.pod(pod), sandbox.Command{
		Args: []string{filepath.Join(harness.Binaries(r.T), "ambient-proxy")}, Stdout: log, Stderr: log,
		Env: append(r.mesh.ControlEnv(r.T, r.pod(pod)), "PROXY_MODE=dedicated", fmt.Sprintf("PROXY_WORKLOAD_INFO=%s/%s", r.pod(pod), pod),
			"POD_NAMESPACE="+r.namespace, "POD_NAME="+pod, "INSTANCE_IP="+r.expand("${"+pod+"}"), "ENABLE_ORIG_SRC=false", "UNSTABLE_ENABLE_SOCKS5=true"),
	})
	r.must(err)
	r.Cleanup(func() { _, _ = proxy.Wait() })
	r.mesh.Eventually("the dedicated proxy", func() error {
		_, err := r.mesh.Sandbox.Get(r.Context(), r.pod(pod), "http://127.0.0.1:15021/healthz/ready")
		return err
	})
}
