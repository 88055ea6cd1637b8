package cli

import (
	"github.com/spf13/cobra"

	"github.com/ambientd/ambientd/internal/ctl/audit"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
)

func newAuditCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "audit", Short: "List all that is not in mutual TLS or not under policy, and why", Args: cobra.NoArgs,
		Long: `List all that is not in mutual TLS or not under policy, and why: pods outside the
mesh, exclusions, old connections, ports that take plaintext, workloads that no
policy protects, open egress, probe ports and UDP. Without -n it covers the cluster.`,
	}
	out := addOutputFlag(cmd)
	all := cmd.Flags().BoolP("all-namespaces", "A", false, "cover every namespace, even with -n")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, scope := cmd.Context(), health.Scope{Namespace: g.overrides.Context.Namespace}
		if *all {
			scope.Namespace = ""
		}
		v, err := g.exactView(ctx)
		if err != nil {
			return err
		}
		status, err := health.Status(ctx, v.Mesh, scope)
		if err != nil {
			return err
		}
		status.AddReports(v.Reports, scope)
		record, err := traffic.ReadRecord(ctx, v.Mesh, scope.Namespace, 0)
		if err != nil {
			return err
		}
		report := audit.Of(v.World, status, record)
		return out.print(cmd, report, func(p *printer) { printAudit(p, report) })
	}
	return cmd
}

func printAudit(p *printer, report *audit.Report) {
	p.linef("Pods in the mesh: %d of %d.", report.Enrolled, report.Pods)
	for _, kind := range audit.Kinds {
		var rows [][]string
		for _, item := range report.Items {
			if item.Kind == kind {
				rows = append(rows, []string{"  " + item.Subject, item.Why})
			}
		}
		if rows == nil && kind == audit.Unknown {
			continue
		}
		p.linef("")
		p.linef("%s", p.bold(kind.Title()))
		if rows == nil {
			p.linef("  none")
		}
		p.table(rows...)
	}
}
