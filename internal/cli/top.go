package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/live"
	"github.com/ambientd/ambientd/internal/traffic"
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
		refresh := !*once && *out == "text" && isTerminal(cmd.OutOrStdout())
		before, _, err := readTraffic(ctx, mesh)
		for taken := time.Now(); err == nil; {
			select {
			case <-time.After(*interval):
			case <-ctx.Done():
				return ctx.Err()
			}
			now, missing, err := readTraffic(ctx, mesh)
			if err != nil {
				return err
			}
			flows := traffic.Flows(before, now, time.Since(taken), scope())
			before, taken = now, time.Now()
			if refresh {
				fmt.Fprint(cmd.OutOrStdout(), "\x1b[H\x1b[2J")
			}
			warnOfMissing(cmd, missing)
			if err := out.print(cmd, flows, func(p *printer) { printFlows(p, flows) }); err != nil || !refresh {
				return err
			}
		}
		return err
	}
	return cmd
}

func newGraphCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "graph", Short: "Draw who talks to whom, as SVG or DOT", Args: cobra.NoArgs}
	scope := g.addAllNamespaces(cmd)
	kind := cmd.Flags().StringP("output", "o", "svg", "svg, dot, json or yaml")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !slices.Contains([]string{"svg", "dot", "json", "yaml"}, *kind) {
			return errors.New("--output must be svg, dot, json or yaml")
		}
		mesh, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		now, missing, err := readTraffic(cmd.Context(), mesh)
		if err != nil {
			return err
		}
		warnOfMissing(cmd, missing)
		flows := traffic.Flows(nil, now, 0, scope())
		switch out := format(*kind); out {
		case "svg":
			_, err = io.WriteString(cmd.OutOrStdout(), traffic.SVG(flows))
		case "dot":
			_, err = io.WriteString(cmd.OutOrStdout(), traffic.DOT(flows))
		default:
			err = out.print(cmd, flows, nil)
		}
		return err
	}
	return cmd
}

// readTraffic reads every proxy. It fails only if none answers.
func readTraffic(ctx context.Context, mesh *live.Mesh) (reading traffic.Reading, missing []error, err error) {
	parts, err := mesh.Parts(ctx)
	if err != nil {
		return nil, nil, err
	}
	reading = traffic.Reading{}
	for _, answer := range live.Ask(ctx, parts.Proxies, mesh.Metrics) {
		if answer.Err != nil {
			missing = append(missing, answer.Err)
		} else {
			reading[answer.Name] = answer.Value
		}
	}
	if len(reading) == 0 {
		return nil, nil, errors.Join(errors.New(`no proxy answers: see "ambientctl doctor"`), errors.Join(missing...))
	}
	return reading, missing, nil
}

func warnOfMissing(cmd *cobra.Command, missing []error) {
	for _, err := range missing {
		fmt.Fprintln(cmd.ErrOrStderr(), "Some traffic is missing:", printable(err.Error()))
	}
}

func printFlows(p *printer, flows []traffic.Flow) {
	if len(flows) == 0 {
		p.linef("No traffic. -A covers every namespace.")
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

func byteRate(rate float64) string {
	for _, unit := range []string{"B", "kB", "MB"} {
		if rate < 1000 {
			return fmt.Sprintf("%.1f %s/s", rate, unit)
		}
		rate /= 1000
	}
	return fmt.Sprintf("%.1f GB/s", rate)
}
