package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/terminal"
)

func newTopCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "top", Short: "Show live connections and rates by pair of workloads", Args: cobra.NoArgs}
	out, scope := addOutputFlag(cmd), g.addAllNamespaces(cmd)
	interval := cmd.Flags().Duration("interval", 2*time.Second, "the time between readings")
	once := cmd.Flags().Bool("once", false, "print one table and exit, as is done when the output is not a terminal")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *interval < 100*time.Millisecond {
			return errors.New("--interval must be at least 100ms")
		}
		ctx := cmd.Context()
		mesh, err := g.mesh(ctx)
		if err != nil {
			return err
		}
		refresh := !*once && *out == "text" && terminal.Is(cmd.OutOrStdout())
		before, _, err := traffic.Read(ctx, mesh, scope())
		if err != nil {
			return err
		}
		for taken := time.Now(); ; {
			if !pace.Sleep(ctx, *interval) {
				return ctx.Err()
			}
			now, missing, err := traffic.Read(ctx, mesh, scope())
			if err != nil && (!refresh || ctx.Err() != nil) {
				return err
			} else if err != nil { // An outage is when one most wants to keep watching.
				missing = []error{err}
			}
			flows := traffic.Flows(before, now, time.Since(taken), scope())
			before, taken = now, time.Now()
			if !refresh {
				warnOfMissing(cmd, missing)
				return out.print(cmd, flows, func(p *printer) { printFlows(p, flows, scope()) })
			}
			if err := redraw(cmd.OutOrStdout().(*os.File), flows, missing, scope()); err != nil {
				return err
			}
		}
	}
	return cmd
}

// redraw replaces the screen in one write, with the busiest flows that fit.
func redraw(out *os.File, flows []traffic.Flow, missing []error, namespace string) error {
	screen := bytes.NewBufferString("\x1b[H\x1b[2J")
	p := &printer{out: screen, color: terminal.WantsColor(out)}
	p.linef("%s  pairs: %d  Ctrl-C quits", time.Now().Format(time.TimeOnly), len(flows))
	if missing != nil {
		p.linef("%s %v", p.warn("Some traffic is missing:"), missing[0])
	}
	const otherLines = 5
	if _, height, err := term.GetSize(int(out.Fd())); err == nil && height > otherLines {
		flows = flows[:min(len(flows), height-otherLines)]
	}
	printFlows(p, flows, namespace)
	_, err := screen.WriteTo(out)
	return err
}

func warnOfMissing(cmd *cobra.Command, missing []error) {
	for _, err := range missing {
		fmt.Fprintln(cmd.ErrOrStderr(), "Some traffic is missing:", printable(err.Error()))
	}
}

func printFlows(p *printer, flows []traffic.Flow, namespace string) {
	if len(flows) == 0 && namespace == "" {
		p.linef("No traffic.")
		return
	} else if len(flows) == 0 {
		p.linef("No traffic in namespace %s. -A covers every namespace.", namespace)
		return
	}
	rows := [][]string{{"SOURCE", "DESTINATION", "SECURITY", "OPEN", "TOTAL", "NEW/S", "UP", "DOWN"}}
	for _, f := range flows {
		paint := p.bad
		switch f.Security {
		case traffic.MTLS:
			paint = p.good
		case traffic.Plaintext:
			paint = p.warn
		}
		rows = append(rows, []string{f.Source, f.Destination, paint(string(f.Security)), fmt.Sprintf("%.0f", f.Open),
			fmt.Sprintf("%.0f", f.Connections), fmt.Sprintf("%.1f", f.ConnectionRate), byteRate(f.UpRate), byteRate(f.DownRate)})
	}
	p.table(rows...)
}

func byteRate(rate float64) string { return byteCount(rate) + "/s" }

func byteCount(n float64) string {
	for _, unit := range []string{"B", "kB", "MB"} {
		if n < 1000 {
			return fmt.Sprintf("%.1f %s", n, unit)
		}
		n /= 1000
	}
	return fmt.Sprintf("%.1f GB", n)
}
