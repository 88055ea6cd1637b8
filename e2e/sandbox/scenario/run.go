package scenario

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
)

// What a client gets in place of a greeting.
const (
	refused            = "connection refused"
	unreachableNetwork = "no route"
	reset              = "reset"
	cleanEnd           = "a clean end"
	silence            = "silence"
)

// run is one scenario under way. Its methods take pods by their bare names, and
// expand the scenario's variables.
type run struct {
	*testing.T
	mesh      Mesh
	namespace string
	variables *strings.Replacer
	changing  *sync.Mutex
}

func (r *run) has(peers Peers) bool      { return r.mesh.Peers&peers != 0 }
func (r *run) expand(text string) string { return r.variables.Replace(text) }
func (r *run) pod(name string) string    { return r.namespace + "/" + name }

func (r *run) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// greet has a pod speak first, with its name, and then echo.
func (r *run) greet(pod string) {
	for port, line := range map[uint16]string{8080: pod, 8081: pod + ":8081"} {
		r.mesh.Serve(r.pod(pod), port, func(conn *net.TCPConn) { greetAndEcho(conn, line) })
	}
}

func greetAndEcho(conn io.ReadWriter, line string) {
	fmt.Fprintln(conn, line)
	_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
}

// ask returns the answer to one connection.
func (r *run) ask(from, to string) string {
	var answer string
	if conn, err := r.mesh.TryDial(r.pod(from), r.expand(to)); err != nil {
		answer = describe(err)
	} else {
		answer = readLine(conn)
		conn.Close()
	}
	// With these no SYN is held, so a refusal comes after the connect. ztunnel's is a close.
	if answer == cleanEnd && r.has(ztunnel) || answer == reset && r.has(ztunnel|IstioCNI) {
		return refused
	}
	return answer
}

// open returns a connection that has been greeted.
func (r *run) open(from, to, greeting string) *net.TCPConn {
	r.Helper()
	conn := r.mesh.Dial(r.pod(from), r.expand(to))
	if got := readLine(conn); got != greeting {
		r.Fatalf("%s to %s: got %q, want %q", from, to, got, greeting)
	}
	return conn
}

// readLine reads no further than the line, and describes a failure in its place.
func readLine(conn net.Conn) string {
	_ = conn.SetReadDeadline(time.Now().Add(harness.Patience))
	var line []byte
	for b := make([]byte, 1); ; line = append(line, b[0]) {
		if _, err := io.ReadFull(conn, b); err != nil {
			return describe(err)
		} else if b[0] == '\n' {
			return string(line)
		}
	}
}

func describe(err error) string {
	switch {
	case err == nil, errors.Is(err, io.EOF):
		return cleanEnd
	case errors.Is(err, syscall.ECONNRESET):
		return reset
	case errors.Is(err, syscall.ECONNREFUSED):
		return refused
	case errors.Is(err, syscall.ENETUNREACH):
		return unreachableNetwork
	case errors.Is(err, os.ErrDeadlineExceeded):
		return silence
	}
	return err.Error()
}

// replace sets the manifests that the scenario has besides its first ones.
func (r *run) replace(manifests string) {
	r.changing.Lock()
	defer r.changing.Unlock()
	// A file of no bytes would count as a failed export.
	r.mesh.Replace(r.T, r.namespace+".yaml", "# changes\n"+r.expand(manifests))
}

// await waits for a change to give a connection another answer.
func (r *run) await(from, to, want string) {
	r.Helper()
	r.mesh.Eventually(fmt.Sprintf("%s to %s giving %q", from, to, want), func() error {
		if got := r.ask(from, to); got != want {
			return fmt.Errorf("got %q", got)
		}
		return nil
	})
}

// awaitDump waits until a text is in a proxy's config dump, or has left it.
func (r *run) awaitDump(node, text string, present bool) {
	r.Helper()
	r.mesh.Eventually(fmt.Sprintf("%s knowing %q: %t", node, text, present), func() error {
		if strings.Contains(r.mesh.Get("proxy/"+node, sandbox.ProxyAdminURL+"/config_dump"), r.expand(text)) != present {
			time.Sleep(100 * time.Millisecond) // a dump is large
			return errors.New("its dump says otherwise")
		}
		return nil
	})
}

// awaitLog waits for a line of a proxy's log that has all the texts.
func (r *run) awaitLog(node string, texts ...string) {
	r.Helper()
	r.mesh.WaitLog(r.mesh.Node(node).Proxy, r.expandAll(texts)...)
}

// logLastError shows the last failure that a pod's proxy logged for it.
func (r *run) logLastError(name string) {
	pod, last := r.mesh.Pod(r.pod(name)), "none"
	for line := range strings.Lines(r.mesh.Log(r.mesh.Node(pod.Node).Proxy)) {
		if strings.Contains(line, "error") && strings.Contains(line, pod.IPs[0].String()+":") {
			last = line
		}
	}
	r.Logf("the last error of %s: %s", name, last)
}

// awaitMetric waits until the series with the labels add up to want.
func (r *run) awaitMetric(node, name string, want float64, labels ...string) {
	r.Helper()
	r.mesh.Eventually(fmt.Sprint(name, labels, " on ", node), func() error {
		if got := r.mesh.Metric(node, name, r.expandAll(labels)...); got != want {
			time.Sleep(100 * time.Millisecond)
			return fmt.Errorf("got %v, want %v", got, want)
		}
		return nil
	})
}

func (r *run) expandAll(texts []string) (expanded []string) {
	for _, text := range texts {
		expanded = append(expanded, r.expand(text))
	}
	return expanded
}
