package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

// awaitable is a kind of object that reaches the proxies.
type awaitable struct {
	kind    string
	aliases []string
	// record is the kind of dump.Record that it becomes, if it has one of its own name.
	record   string
	get      func(ctx context.Context, c *kube.Client, namespace, name string) error
	complete func(*globals) cobra.CompletionFunc
}

func awaitableOf[T resource.Object](kind resource.Kind[T], record string, aliases ...string) awaitable {
	return awaitable{kind.String(), append(aliases, strings.ToLower(kind.String())), record, func(ctx context.Context, c *kube.Client, namespace, name string) error {
		_, err := kube.Get(ctx, c, kind, namespace, name)
		return err
	}, func(g *globals) cobra.CompletionFunc { return complete(g, kind) }}
}

func awaitables() []awaitable {
	return []awaitable{
		awaitableOf(resource.AuthorizationPolicies, "policy", "authorizationpolicies", "ap"),
		awaitableOf(resource.PeerAuthentications, "", "peerauthentications", "pa"),
		awaitableOf(resource.Services, "service", "services", "svc"),
		awaitableOf(resource.ServiceEntries, "service", "serviceentries", "se"),
		awaitableOf(resource.Pods, "workload", "pods", "po"),
		awaitableOf(resource.WorkloadEntries, "workload", "workloadentries", "we"),
	}
}

// awaited is what wait waits for.
type awaited struct {
	awaitable
	namespace, name string
	deletion        bool
	threshold       float64
	// have and of count the proxies at the last look.
	have, of int
}

// waited is the output of wait.
type waited struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Current of all Proxies are as was waited for.
	Current int    `json:"current"`
	Proxies int    `json:"proxies"`
	Note    string `json:"note,omitempty"`
}

func newWaitCommand(g *globals) *cobra.Command {
	var w awaited
	cmd := &cobra.Command{
		Use:   "wait KIND [NAMESPACE/]NAME",
		Short: "Wait until the proxies hold an object's present version, or have dropped it",
		Long: `Wait until the proxies hold what an object now says, or with --for=delete, until
it is gone from the API and from them. It reads each proxy's own state.

KIND is AuthorizationPolicy, PeerAuthentication, Service, ServiceEntry, Pod or
WorkloadEntry, in any of kubectl's spellings.`,
		Example: `  ambientctl wait --for=distribution authorizationpolicy shop/db
  ambientctl wait --for=delete svc/db -n shop --threshold 0.9`,
		Args: cobra.RangeArgs(1, 2),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) (kinds []string, _ cobra.ShellCompDirective) {
			for _, a := range awaitables() {
				if len(args) == 0 {
					kinds = append(kinds, strings.ToLower(a.kind))
				} else if len(args) == 1 && slices.Contains(a.aliases, strings.ToLower(args[0])) {
					return a.complete(g)(cmd, args, typed)
				}
			}
			return kinds, cobra.ShellCompDirectiveNoFileComp
		},
	}
	out := addOutputFlag(cmd)
	condition := cmd.Flags().String("for", "distribution", "the `condition`: distribution or delete")
	timeout := cmd.Flags().Duration("timeout", 30*time.Second, "how long to wait, or 0 for ever")
	cmd.Flags().Float64Var(&w.threshold, "threshold", 1, "the `share` of proxies that is enough, above 0 and at most 1")
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{"distribution", "delete"}, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if w.deletion = *condition == "delete"; !w.deletion && *condition != "distribution" {
			return fmt.Errorf("--for %q is not distribution or delete", *condition)
		}
		if !(w.threshold > 0 && w.threshold <= 1) {
			return fmt.Errorf("--threshold %v is not above 0 and at most 1", w.threshold)
		}
		if err := w.parse(strings.Join(args, "/"), g.namespace()); err != nil {
			return err
		}
		m, err := g.mesh(cmd.Context())
		if err != nil {
			return err
		}
		var v *view
		first := true
		if err := await(cmd, *timeout, func(ctx context.Context) (string, error) {
			defer func() { first = false }()
			switch err := w.get(ctx, m.Cluster, w.namespace, w.name); {
			case err == nil && w.deletion:
				return w.String() + " to be deleted", nil
			case err != nil && (!w.deletion || !apierrors.IsNotFound(err)):
				if first && ctx.Err() == nil {
					return "", hopeless{err}
				}
				return "", err
			}
			if v, err = observe(ctx, m); err != nil {
				return "", err
			}
			return w.check(ctx, v)
		}); err != nil {
			return err
		}
		problem, accepted := w.report(v)
		if !accepted {
			return refusal(fmt.Sprintf("%s is not accepted: %s", &w, printable(problem)))
		}
		return out.print(cmd, waited{w.kind, w.namespace, w.name, w.have, w.of, problem}, func(p *printer) {
			if problem != "" {
				p.linef("%s %s", p.warn("Note:"), problem)
			}
			p.linef("%s %s %d of %d proxies.", &w, map[bool]string{true: "is gone from", false: "has reached"}[w.deletion], w.have, w.of)
		})
	}
	return cmd
}

func (w *awaited) String() string { return w.kind + " " + w.namespace + "/" + w.name }

func (w *awaited) parse(text, namespace string) error {
	parts := strings.Split(text, "/")
	if len(parts) == 2 {
		parts = []string{parts[0], namespace, parts[1]}
	}
	if len(parts) != 3 || slices.Contains(parts, "") {
		return fmt.Errorf("%q is not KIND [NAMESPACE/]NAME", text)
	}
	kind, _, _ := strings.Cut(strings.ToLower(parts[0]), ".")
	for _, a := range awaitables() {
		if slices.Contains(a.aliases, kind) {
			w.awaitable, w.namespace, w.name = a, parts[1], parts[2]
			return nil
		}
	}
	return fmt.Errorf("%q is not AuthorizationPolicy, PeerAuthentication, Service, ServiceEntry, Pod or WorkloadEntry", parts[0])
}

// report says how control takes the object.
func (w *awaited) report(v *view) (problem string, accepted bool) {
	for _, r := range v.Reports {
		if r.Kind == w.kind && r.Object.GetNamespace() == w.namespace && r.Object.GetName() == w.name {
			return r.Problem, r.Accepted
		}
	}
	return "", true
}

// check compares each proxy with what the objects translate to now.
func (w *awaited) check(ctx context.Context, v *view) (string, error) {
	if v.guessed != nil && slices.ContainsFunc(v.parts.Controls, func(in live.Instance) bool { return in.Ready }) {
		return "", v.guessed
	}
	expected := dump.Of(v.Snapshot)
	want := w.traces(expected, v.RootNamespace())
	if _, accepted := w.report(v); accepted && len(want) == 0 && w.record != "" && !w.deletion {
		return w.String() + " to mean something to a proxy: it has no address yet, or is meant for a waypoint or another revision", nil
	}
	proxies := live.Serving(v.parts.Proxies)
	var behind []string
	for _, answer := range live.Ask(ctx, proxies, func(ctx context.Context, in live.Instance) ([]string, error) {
		held, err := v.ConfigDump(ctx, in)
		if err != nil {
			return nil, err
		}
		return dump.Differences(want, w.traces(held, v.RootNamespace()), func(dump.Record) bool { return true }), nil
	}) {
		if apierrors.IsForbidden(answer.Err) {
			return "", answer.Err
		} else if answer.Err != nil {
			behind = append(behind, answer.Err.Error())
		} else if answer.Value != nil {
			behind = append(behind, fmt.Sprintf("%s %s", answer.Instance, answer.Value[0]))
		}
	}
	switch w.have, w.of = len(proxies)-len(behind), len(proxies); {
	case w.of == 0:
		return "a proxy to run", nil
	case float64(w.have)/float64(w.of) >= w.threshold:
		return "", nil
	}
	return fmt.Sprintf("%d of %d proxies: %s", len(behind), w.of, firstOf(behind)), nil
}

// traces returns all that the object leaves in a dump. A policy with a selector
// is in force only once the workloads that it selects name it.
func (w *awaited) traces(held *dump.Dump, rootNamespace string) map[dump.Record]string {
	ours := func(policy string) bool {
		if w.record == "" {
			return strings.Contains(policy, "converted_")
		}
		return w.record == "policy" && policy == w.namespace+"/"+w.name
	}
	near := func(namespace string) bool { return namespace == w.namespace || w.namespace == rootNamespace }
	traces := map[dump.Record]string{}
	for r, content := range held.Records() {
		if r == (dump.Record{Kind: w.record, Namespace: w.namespace, Name: w.name}) || r.Kind == "policy" && ours(r.Namespace+"/"+r.Name) && near(r.Namespace) {
			traces[r] = content
		}
	}
	for _, workload := range held.Workloads {
		for _, policy := range workload.Policies {
			if ours(policy) && near(workload.Namespace) {
				traces[dump.Record{Kind: "the policy on", Namespace: workload.Namespace, Name: workload.Name}] = policy
			}
		}
	}
	return traces
}
