package sandbox_test

import (
	"bufio"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestDemoShowsTheMainJob(t *testing.T) {
	t.Parallel()
	asEachUser(t, func(t *testing.T, u *user) {
		cmd := u.command("demo")
		cmd.Env = append(cmd.Env, "PATH=/nonexistent")
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		story := regexp.MustCompile(`(?s)(10\.244\.1\.2:\d+) -> 10\.244\.2\.2:8080\s+GET /order\?card=4242.*` +
			`-> 10\.244\.2\.2:15008.*order 2 taken from 10\.244\.1\.2:.*/ns/shop/sa/web.*/ns/shop/sa/db.*` +
			`order 3 taken from (\S+).*Gbit/s \([1-9]\d* MB`)
		if match := story.FindStringSubmatch(string(output)); match == nil || match[1] != match[2] {
			t.Errorf("the demo printed:\n%s", output)
		}
		u.checkNothingLeft()
	})
}

func TestInterruptedDemoLeavesNothing(t *testing.T) {
	t.Parallel()
	asEachUser(t, func(t *testing.T, u *user) {
		for _, step := range []string{"1. Start", "6. Throughput"} {
			cmd := u.command("demo")
			stdout, err := cmd.StdoutPipe()
			if err != nil {
				t.Fatal(err)
			}
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			for lines := bufio.NewScanner(stdout); lines.Scan() && !strings.HasPrefix(lines.Text(), step); {
			}
			_ = cmd.Process.Signal(os.Interrupt)
			rest, _ := io.ReadAll(stdout)
			// On a stalled machine the demo can finish before the signal is sent.
			if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 130 && !strings.Contains(string(rest), "Done in") {
				t.Errorf("interrupted at %q: %v, want exit status 130", step, err)
			}
			u.checkNothingLeft()
		}
	})
}
