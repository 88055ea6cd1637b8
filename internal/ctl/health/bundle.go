package health

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/mesh/dump"
)

const (
	maxLogs   = 100 // of each part
	maxEvents = 1000
	redacted  = "[redacted]"
)

// The parts log no secret, but an error can quote what a peer or a user wrote.
var secret = regexp.MustCompile(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|$)|eyJ[\w-]+\.[\w.-]+|(?i:bearer) [\w.~+/=-]{16,}`)

// Bundle is a support archive, as tar.gz. It reads no Secret, and holds no
// ConfigMap, pod spec or annotation. What cannot be read becomes a file that says why.
type Bundle struct {
	zipped  *gzip.Writer
	archive *tar.Writer
	// err is the first failure to write.
	err error
}

// NewBundle starts an archive. Pass it to Gather, and then call Finish.
func NewBundle(w io.Writer) *Bundle {
	zipped := gzip.NewWriter(w)
	return &Bundle{zipped: zipped, archive: tar.NewWriter(zipped)}
}

func (b *Bundle) addDump(proxy live.Answer[dump.Dump]) {
	if b == nil {
		return
	}
	if proxy.Value.Version.Product != dump.Product {
		// ztunnel's settings can hold the headers that it sends to the CA.
		proxy.Value.Config = nil
	}
	b.addJSON(fileOf(proxy.Instance, "config_dump.json"), proxy.Value, proxy.Err)
}

// Finish adds all the rest, and ends the archive.
func (b *Bundle) Finish(ctx context.Context, mesh *live.Mesh, f *Facts) error {
	b.add("version.txt", []byte(f.Version+"\n"), nil)
	b.addJSON("findings.json", Examine(f), nil)
	b.addJSON("parts.json", f.Parts, nil)
	b.addJSON("status.json", f.Judge(), nil)
	nodes := map[string]corev1.NodeSystemInfo{}
	for _, node := range f.Nodes {
		nodes[node.Name] = node.Status.NodeInfo
	}
	b.addJSON("nodes.json", nodes, nil)
	policies, err := kube.List(ctx, mesh.Cluster, resource.AuthorizationPolicies, resource.Filter{})
	for _, policy := range policies {
		redactPolicy(policy)
	}
	b.addJSON("authorizationpolicies.json", policies, err)
	events, err := kube.List(ctx, mesh.Cluster, resource.Events, resource.Filter{})
	b.add("events.txt", describeEvents(events, f.Parts), err)
	for _, agent := range f.Agents {
		if !agent.Istio {
			b.addJSON(fileOf(agent.Instance, "status.json"), agent.Value, agent.Err)
		}
	}
	// ztunnel logs its settings too.
	foreign := map[string]bool{}
	for _, proxy := range f.Proxies {
		foreign[proxy.Name] = proxy.Err == nil && proxy.Value.Version.Product != dump.Product
	}
	for _, instances := range [][]live.Instance{f.Parts.Agents, f.Parts.Proxies, f.Parts.Controls} {
		for _, page := range live.Ask(ctx, instances, mesh.MetricsPage) {
			b.add(fileOf(page.Instance, "metrics.txt"), page.Value, page.Err)
		}
		b.addLogs(ctx, mesh, slices.DeleteFunc(slices.Clone(instances), func(in live.Instance) bool { return in.Istio || foreign[in.Name] }))
	}
	return errors.Join(b.err, b.archive.Close(), b.zipped.Close(), ctx.Err())
}

// A condition on a request's header is where people compare an API key.
func redactPolicy(policy *crd.AuthorizationPolicy) {
	policy.Annotations, policy.ManagedFields = nil, nil
	for _, rule := range policy.Spec.GetRules() {
		for _, condition := range rule.GetWhen() {
			if strings.HasPrefix(condition.GetKey(), "request.") {
				condition.Values = slices.Repeat([]string{redacted}, len(condition.GetValues()))
				condition.NotValues = slices.Repeat([]string{redacted}, len(condition.GetNotValues()))
			}
		}
	}
}

func fileOf(in live.Instance, name string) string {
	return path.Join(string(in.Part), strings.ReplaceAll(in.Name, "/", "-"), name)
}

func (b *Bundle) add(name string, data []byte, err error) {
	if err != nil {
		name, data = name+".error", []byte(err.Error())
	}
	data = secret.ReplaceAll(data, []byte(redacted))
	if b.err == nil {
		b.err = b.archive.WriteHeader(&tar.Header{Name: path.Join("ambientd", name), Mode: 0o600, Size: int64(len(data)), ModTime: time.Now()})
	}
	if b.err == nil {
		_, b.err = b.archive.Write(data)
	}
}

func (b *Bundle) addJSON(name string, value any, err error) {
	data, encodeErr := json.MarshalIndent(value, "", "  ")
	b.add(name, data, errors.Join(err, encodeErr))
}

// addLogs takes first the instances that are not ready or have restarted.
func (b *Bundle) addLogs(ctx context.Context, mesh *live.Mesh, instances []live.Instance) {
	restarted := func(in live.Instance) bool {
		return in.Pod != nil && slices.ContainsFunc(in.Pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.RestartCount > 0 })
	}
	var troubled, sound []live.Instance
	for _, in := range instances {
		if !in.Ready || restarted(in) {
			troubled = append(troubled, in)
		} else {
			sound = append(sound, in)
		}
	}
	chosen := append(troubled, sound...)[:min(len(instances), maxLogs)]
	for _, name := range []string{"log.txt", "previous-log.txt"} {
		for _, log := range live.Ask(ctx, chosen, func(ctx context.Context, in live.Instance) ([]byte, error) {
			return mesh.Log(ctx, in, name != "log.txt")
		}) {
			b.add(fileOf(log.Instance, name), log.Value, log.Err)
		}
		chosen = slices.DeleteFunc(chosen, func(in live.Instance) bool { return !restarted(in) })
	}
}

// describeEvents lists the newest events that are from the mesh, about its pods, or about its plugin.
func describeEvents(events []*corev1.Event, parts live.Parts) (text []byte) {
	ours := regexp.MustCompile("^(agent|ambientd)-")
	namespaces := map[string]bool{}
	for _, in := range parts.All() {
		namespaces[in.Namespace] = true
	}
	events = slices.DeleteFunc(events, func(e *corev1.Event) bool {
		return !namespaces[e.Namespace] && !ours.MatchString(e.Source.Component) && !strings.Contains(e.Message, "ambient-cni")
	})
	last := func(e *corev1.Event) time.Time {
		if e.LastTimestamp.IsZero() {
			return e.EventTime.Time
		}
		return e.LastTimestamp.Time
	}
	slices.SortStableFunc(events, func(a, b *corev1.Event) int { return last(a).Compare(last(b)) })
	for _, e := range events[max(len(events)-maxEvents, 0):] {
		o := e.InvolvedObject
		text = fmt.Appendf(text, "%s %s %s %s %s x%d %q\n", last(e).UTC().Format(time.RFC3339), e.Type, e.Reason, o.Kind, path.Join(o.Namespace, o.Name), max(e.Count, 1), e.Message)
	}
	return text
}
