//go:build h2spec

package hbone_test

import (
	"crypto/tls"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ambientd/ambientd/hbone"
)

// notApplicable are the cases that assume something a CONNECT-only server with
// our settings does not offer. Package tunnel tests the same rules on CONNECT streams.
var notApplicable = []string{
	// They expect a GET or POST to stay open or to have a body. Ours get 400 at once.
	"Sends a WINDOW_UPDATE frame on half-closed (remote) stream",
	"Sends a PRIORITY frame on half-closed (remote) stream",
	"closed: Sends a DATA frame after sending RST_STREAM frame",
	"Sends HEADERS frames that causes their advertised concurrent stream limit",
	"Sends a WINDOW_UPDATE frame with a flow control window increment of 0 on a stream",
	"Sends multiple WINDOW_UPDATE frames increasing the flow control window to above 2^31-1 on a stream",
	"Sends a second HEADERS frame without the END_STREAM flag",
	"Sends a HEADERS frame that contains a pseudo-header field as trailers",
	`Sends a HEADERS frame with the "content-length" header field`,
	// They use a header table after acknowledging that its size is 0.
	"Sends a dynamic table size update",
	"Sends multiple dynamic table size update",
	"Sends multiple CONTINUATION frames preceded by a HEADERS frame",
	// It assumes a frame limit of 16 KiB, and we advertise 1 MiB.
	"Sends a large size HEADERS frame that exceeds the SETTINGS_MAX_FRAME_SIZE",
}

func TestH2specFailsOnlyWhereItDoesNotApply(t *testing.T) {
	config := ca.Config(serverID)
	config.ClientAuth = tls.NoClientCert // h2spec has no certificate
	_, port, _ := net.SplitHostPort(serve(t, hbone.Server{TLS: config, Handler: accepting(echo)}).addr())
	output, err := exec.CommandContext(t.Context(), "h2spec", "--host=127.0.0.1", "--port="+port, "--tls", "--insecure").CombinedOutput()
	summary := regexp.MustCompile(`\d+ tests, \d+ passed.*`).Find(output)
	if summary == nil {
		t.Fatalf("running h2spec: %v\n%s", err, output)
	}
	t.Logf("%s", summary)
	for _, failure := range regexp.MustCompile(`× \d+: (.*)`).FindAllStringSubmatch(string(output), -1) {
		if !slices.ContainsFunc(notApplicable, func(name string) bool { return strings.HasPrefix(failure[1], name) }) {
			t.Errorf("failed: %s", failure[1])
		}
	}
}
