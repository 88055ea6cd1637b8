// Command testreport reads the output of `go test -json` for CI. It prints what
// failed and the totals, and fails if a test was skipped for any reason other
// than a missing program of another project.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
)

// slowTest is the duration, in seconds, from which a passing test is listed.
const slowTest = 15

// needsPeer matches the variables that name other projects' programs and charts.
var needsPeer = regexp.MustCompile(`ZTUNNEL_BIN|ISTIOD_BIN|ISTIOCTL_BIN|ISTIO_CNI_DIR|ISTIO_CHARTS_DIR|(CONTAINERD2|CRIO|FLANNEL|CALICO|KUBE_ROUTER|MULTUS)_DIR`)

type event struct {
	Action, Package, Test, Output string
	Elapsed                       float64
}

func main() {
	if !report(os.Stdin, os.Stdout) {
		os.Exit(1)
	}
}

func report(in io.Reader, out io.Writer) (ok bool) {
	var passed, failed, skipped int
	output := map[[2]string]*strings.Builder{}
	lines := bufio.NewReader(in)
	for {
		line, err := lines.ReadString('\n')
		if line == "" && err != nil {
			break
		}
		var e event
		if json.Unmarshal([]byte(line), &e) != nil || e.Action == "" {
			fmt.Fprint(out, line)
			continue
		}
		key := [2]string{e.Package, e.Test}
		if e.Test == "" {
			fmt.Fprint(out, e.Output)
			if e.Action == "fail" { // a crash or a time-out leaves tests without a verdict
				failed++
				for key, text := range output {
					if key[0] == e.Package {
						fmt.Fprint(out, text)
					}
				}
			}
			continue
		}
		if output[key] == nil {
			output[key] = new(strings.Builder)
		}
		text := output[key]
		text.WriteString(e.Output)
		switch {
		case e.Action == "pass":
			passed++
			if e.Elapsed >= slowTest {
				fmt.Fprintf(out, "%s took %.0f s\n", e.Test, e.Elapsed)
			}
		case e.Action == "skip" && needsPeer.MatchString(text.String()):
			skipped++
		case e.Action == "skip":
			failed++
			fmt.Fprintf(out, "%s%s was skipped, which CI does not allow\n", text, e.Test)
		case e.Action == "fail":
			failed++
			fmt.Fprint(out, text)
		default:
			continue
		}
		delete(output, key)
	}
	fmt.Fprintf(out, "%d passed, %d failed, %d skipped\n", passed, failed, skipped)
	return failed == 0 && passed > 0
}
