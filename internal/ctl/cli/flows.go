package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	typeapi "istio.io/api/type/v1beta1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/internal/control/translate"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/ctl/suggest"
	"github.com/ambientd/ambientd/internal/ctl/traffic"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/flow"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// flowsCommand is one run of "ambientctl flows".
type flowsCommand struct {
	*cobra.Command
	out    *format
	filter traffic.Filter
	since  time.Duration
	pods   bool
}

func newFlowsCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "flows", Short: "Show who has connected to whom, and what became of it", Args: cobra.NoArgs,
		Long: `Show the flows that the proxies have recorded, by default for a day: who connected
to whom, how, and with what verdict. They include refusals, pods that have ended,
and connections that predate the enrolment.

With --against it replays the allowed ones as if some manifests had been applied,
lists those that would break, and exits with status 2 if there are any.`,
		Example: `  ambientctl flows -n shop --to db --port 5432
  ambientctl flows -A --verdict deny --follow
  ambientctl flows -n shop --against policies/`,
	}
	c, scope, flags := &flowsCommand{Command: cmd, out: addOutputFlag(cmd)}, g.addAllNamespaces(cmd), cmd.Flags()
	flags.DurationVar(&c.since, "since", 0, "only flows that were open within this `time`; their counts stay whole")
	flags.StringVar(&c.filter.From, "from", "", "only this `client`: [NAMESPACE/]NAME of a workload or pod, NAMESPACE/, an identity, an address or a range")
	flags.StringVar(&c.filter.To, "to", "", "only this `server`: as --from, or a service, a host or *.HOST")
	flags.Uint16Var(&c.filter.Port, "port", 0, "only this `port` of the server")
	flags.StringVar(&c.filter.Verdict, "verdict", "", "only this `verdict`: allow, deny, failed, or would-deny for dry runs and audited egress")
	flags.BoolVar(&c.pods, "pods", false, "give each pair of pods a row, with their addresses, as JSON and YAML always do")
	follow := flags.Bool("follow", false, "go on, and print each flow again when it has new connections")
	against := flags.StringArray("against", nil, "replay against the manifests at each such `path` (a directory, a file or -)")
	cmd.MarkFlagsMutuallyExclusive("follow", "against")
	_ = cmd.RegisterFlagCompletionFunc("verdict", cobra.FixedCompletions(traffic.Verdicts, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		c.filter.Namespace = scope()
		switch err := c.filter.Check(); {
		case err != nil:
			return err
		case c.since < 0:
			return errors.New("--since must not be negative")
		case *follow && *c.out == "yaml":
			return errors.New("--follow prints text, or a line of JSON for each flow")
		case flags.Changed("against"):
			return c.replay(g, *against)
		}
		mesh, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		record, err := c.read(mesh)
		switch {
		case err != nil:
			return err
		case *follow:
			return c.follow(mesh, record)
		}
		return c.out.print(cmd, record, func(p *printer) { printRecord(p, record.Flows, c.pods, c.filter.Namespace) })
	}
	return cmd
}

// read also warns of what is missing.
func (c *flowsCommand) read(mesh *live.Mesh) (*traffic.Record, error) {
	record, err := traffic.ReadRecord(c.Context(), mesh, c.filter.Namespace, c.since)
	if err != nil {
		return nil, err
	}
	record.Flows = c.filter.Apply(record.Flows)
	for _, gap := range record.Gaps {
		c.warn(gap.Why)
	}
	for _, loss := range record.Losses() {
		c.warn(loss)
	}
	return record, nil
}

func (c *flowsCommand) warn(text string) {
	fmt.Fprintln(c.ErrOrStderr(), "Some flows are missing:", printable(text))
}

func (c *flowsCommand) follow(mesh *live.Mesh, record *traffic.Record) error {
	type row struct {
		flow.Key
		node string
	}
	counted, p, warned := map[row]uint64{}, newPrinter(c.OutOrStdout()), ""
	for header := true; ; {
		fresh := slices.DeleteFunc(record.Flows, func(f traffic.Seen) bool {
			before, known := counted[row{f.Key, f.Node}]
			counted[row{f.Key, f.Node}] = f.Connections
			return known && before == f.Connections
		})
		if *c.out == "json" {
			for _, f := range fresh {
				p.err = cmp.Or(p.err, json.NewEncoder(p.out).Encode(f))
			}
		} else if rows := flowRows(p, fresh, true); header || len(rows) > 1 {
			if !header {
				rows = rows[1:]
			}
			p.table(rows...)
			header = false
		}
		began := time.Now()
		if p.err != nil || !pace.Sleep(c.Context(), time.Second) {
			return cmp.Or(p.err, c.Context().Err())
		}
		// An outage is when one most wants to keep watching. The margin covers a proxy that is slow to answer.
		var err error
		record, err = traffic.ReadRecord(c.Context(), mesh, c.filter.Namespace, time.Since(began)+time.Minute)
		trouble := ""
		if err != nil {
			record, trouble = &traffic.Record{}, err.Error()
		} else if len(record.Gaps) > 0 {
			trouble = record.Gaps[0].Why
		}
		if trouble != "" && trouble != warned && c.Context().Err() == nil {
			c.warn(trouble)
		}
		record.Flows, warned = c.filter.Apply(record.Flows), trouble
	}
}

func (c *flowsCommand) replay(g *globals, paths []string) error {
	proposed, err := loadManifests(c.Context(), paths, c.InOrStdin(), g.namespace())
	if err != nil {
		return err
	}
	v, err := g.exactView(c.Context())
	if err != nil {
		return err
	}
	record, err := c.read(v.Mesh)
	if err != nil {
		return err
	}
	if len(record.Coverage) == 0 && len(record.Flows) == 0 {
		return errors.New("no proxy has recorded flows there, so there is nothing to replay")
	}
	replay, err := suggest.Against(v.World, proposed, record.Flows)
	if err != nil {
		return err
	}
	for _, note := range unreplayed(v.World, proposed, c.filter.Namespace) {
		fmt.Fprintln(c.ErrOrStderr(), "Note:", note)
	}
	if err := c.out.print(c.Command, replay, func(p *printer) { printReplay(p, replay, c.pods) }); err != nil {
		return err
	}
	if len(replay.Breaks) > 0 {
		return exitNo
	}
	if slices.ContainsFunc(record.Gaps, func(gap traffic.Gap) bool { return !gap.Unrecorded }) {
		return errors.New("a proxy did not answer, so its flows were not replayed")
	}
	return nil
}

// unreplayed names what the manifests could break beyond the flows that are replayed.
func unreplayed(now *explain.World, proposed []metav1.Object, namespace string) (notes []string) {
	for _, o := range proposed {
		in := o.GetNamespace()
		switch o := o.(type) {
		case *networkingv1.NetworkPolicy:
			notes = append(notes, `NetworkPolicies are not replayed; "ambientctl explain -f" judges a connection by them`)
		case *corev1.Pod, *corev1.Service:
			notes = append(notes, "workloads and Services are replayed as they are now, and not as the manifests have them")
		case *corev1.Namespace:
			in = o.Name
			if old := now.Namespace(in); old != nil && cmp.Or(o.Labels[membership.ModeLabel], old.Labels[membership.ModeLabel]) != old.Labels[membership.ModeLabel] {
				notes = append(notes, fmt.Sprintf(`the change of namespace %s's enrolment is not replayed; "ambientctl enroll --dry-run" checks that`, in))
			}
		case *crd.AuthorizationPolicy:
			if slices.ContainsFunc(translate.Targets(o), func(t *typeapi.PolicyTargetReference) bool { return t.GetKind() != "ServiceEntry" }) {
				notes = append(notes, fmt.Sprintf("AuthorizationPolicy %s/%s is not replayed, since a waypoint enforces it", in, o.Name))
			}
		}
		if namespace != "" && in != "" && in != namespace {
			notes = append(notes, fmt.Sprintf("some objects are in namespace %s, and only -A replays all its flows", in))
		}
	}
	slices.Sort(notes)
	return slices.Compact(notes)
}
