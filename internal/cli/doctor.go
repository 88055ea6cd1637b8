package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/doctor"
	"github.com/ambientd/ambientd/internal/version"
)

func newDoctorCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a cluster before or after installing, and name the remedies",
		Long:  "Check the nodes, the primary CNI, sidecars, the mesh's parts, certificates and\nversions. The exit status is 2 for a fault, and 0 if there are only warnings.",
		Args:  cobra.NoArgs,
	}
	out := addOutputFlag(cmd)
	bundle := cmd.Flags().String("bundle", "", "also write a support archive (tar.gz), without keys or tokens, to this new file")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		mesh, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		facts, err := doctor.Gather(cmd.Context(), mesh, version.String())
		if err != nil {
			return err
		}
		checks := doctor.Examine(facts)
		if err := out.print(cmd, checks, func(p *printer) { printChecks(p, checks) }); err != nil {
			return err
		}
		if *bundle != "" {
			file, err := os.OpenFile(*bundle, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if err != nil {
				return fmt.Errorf("creating the bundle: %w", err)
			}
			if err := errors.Join(doctor.WriteBundle(cmd.Context(), file, mesh, facts), file.Close()); err != nil {
				return fmt.Errorf("writing the bundle: %w", errors.Join(err, os.Remove(*bundle)))
			}
			fmt.Fprintln(cmd.ErrOrStderr(), "Wrote", *bundle)
		}
		for _, check := range checks {
			if slices.ContainsFunc(check.Findings, func(f doctor.Finding) bool { return f.Fault }) {
				return exitNo
			}
		}
		return nil
	}
	return cmd
}

func printChecks(p *printer, checks []doctor.Check) {
	for _, check := range checks {
		if len(check.Findings) == 0 {
			p.linef("%s     %s", p.good("ok"), check.Name)
		}
		for _, finding := range check.Findings {
			mark := p.warn("warn ")
			if finding.Fault {
				mark = p.bad("FAULT")
			}
			p.linef("%s  %s: %s", mark, check.Name, finding.Problem)
			p.linef("       %s", finding.Remedy)
		}
	}
}
