// Package enroll moves a namespace or a pod into the mesh or out of it. It plans
// the change, writes the label, and tells when the change has become true.
package enroll

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ambientd/ambientd/ambient/membership"
	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/ctl/explain"
	"github.com/ambientd/ambientd/internal/ctl/health"
	"github.com/ambientd/ambientd/internal/ctl/live"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// Change is one change of membership. As JSON it is the output of enroll and unenroll.
type Change struct {
	// Changed is true if the label was written.
	Changed bool `json:"changed"`
	// Moving names the pods whose membership changes.
	Moving []string `json:"moving"`
	Breaks []string `json:"breaks,omitempty"`
	Notes  []string `json:"notes,omitempty"`
	// Pods and Findings are set once the change is true.
	Pods     []health.Pod     `json:"pods,omitempty"`
	Findings []health.Finding `json:"-"`

	// ResetExisting has a pod that joins, or has joined, lose the connections that predate its enrolment.
	ResetExisting bool `json:"-"`

	view  *explain.View
	scope health.Scope
	join  bool
	// These are as they were before the change.
	namespace    *corev1.Namespace
	pods, moving []*corev1.Pod
}

// mode is the label's new value, or nil to remove it. A pod needs "none" to
// leave an enrolled namespace, and a namespace needs it where pods are enrolled by default.
func (c *Change) mode() *string {
	switch {
	case c.join:
		return new(membership.ModeAmbient)
	case c.scope.Pod != "" || c.view.Memberships.On("").EnrollByDefault:
		return new(membership.ModeNone)
	}
	return nil
}

// Apply writes the label.
func (c *Change) Apply(ctx context.Context) error {
	labels := map[string]*string{membership.ModeLabel: c.mode()}
	if c.ResetExisting {
		labels[membership.ResetLabel] = new("true")
	}
	if err := c.label(ctx, labels); err != nil {
		return fmt.Errorf("changing the label %s: %w", membership.ModeLabel, err)
	}
	c.Changed = true
	return nil
}

// Finish takes back the request for a reset, even after an interrupt, unless the label was there before.
func (c *Change) Finish(ctx context.Context) error {
	before := c.namespace.Labels
	if c.scope.Pod != "" {
		before = c.pods[0].Labels
	}
	if !c.ResetExisting || before[membership.ResetLabel] == "true" {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	if err := c.label(ctx, map[string]*string{membership.ResetLabel: nil}); err != nil {
		return fmt.Errorf("removing the label %s: %w", membership.ResetLabel, err)
	}
	return nil
}

func (c *Change) label(ctx context.Context, labels map[string]*string) error {
	if c.scope.Pod != "" {
		return kube.PatchMetadata(ctx, c.view.Mesh.Cluster, resource.Pods, c.pods[0], kube.Metadata{Labels: labels})
	}
	return kube.PatchMetadata(ctx, c.view.Mesh.Cluster, resource.Namespaces, c.namespace, kube.Metadata{Labels: labels})
}

// WaitingFor names the first thing that keeps the change from being true, or returns "".
func (c *Change) WaitingFor(ctx context.Context) (string, error) {
	report, err := health.Status(ctx, c.view.Mesh, c.scope)
	if err != nil {
		return "", err
	}
	waits, moved := c.progress(report.Pods)
	if waits != nil {
		return explain.FirstOf(waits), nil
	}
	waitingFor, err := c.proxyBehind(ctx, moved)
	if waitingFor == "" && err == nil {
		c.Pods, c.Findings = report.Pods, report.Findings
	}
	return waitingFor, err
}

// progress says which pods are not yet as they should be on their nodes, and which have moved.
func (c *Change) progress(pods []health.Pod) (waits []string, moved map[string]bool) {
	moved = map[string]bool{}
	for _, pod := range pods {
		switch name, moving := pod.String(), slices.Contains(c.Moving, pod.String()); {
		case moving && pod.Membership.Member != c.join:
			waits = append(waits, fmt.Sprintf("pod %s, of which its agent says: %s", name, pod.Membership.Detail))
		case pod.Problem != "" && pod.Membership.Member == c.join:
			waits = append(waits, fmt.Sprintf("pod %s: %s", name, pod.Problem))
		case moving && pod.Listeners == health.Unknown && c.join:
			waits = append(waits, fmt.Sprintf("word of pod %s from node %s", name, pod.Node))
		case c.ResetExisting && pod.Membership.Member && pod.PlaintextConnections > 0:
			waits = append(waits, fmt.Sprintf("the old connections of pod %s to be reset", name))
		case moving && c.join == (pod.Annotation == status.Enabled):
			moved[name] = true
		}
	}
	return waits, moved
}

// proxyBehind names a ready proxy that would still reach a moved pod in the old way.
func (c *Change) proxyBehind(ctx context.Context, moved map[string]bool) (string, error) {
	parts, err := c.view.Mesh.Parts(ctx)
	if err != nil {
		return "", err
	}
	ready := slices.DeleteFunc(parts.Proxies, func(in live.Instance) bool { return !in.Ready })
	for _, answer := range live.Ask(ctx, ready, func(ctx context.Context, in live.Instance) (stale []string, err error) {
		held, err := c.view.Mesh.ConfigDump(ctx, in)
		for _, w := range held.Workloads {
			if name := w.Namespace + "/" + w.Name; moved[name] && c.join != (w.Protocol == "HBONE") {
				stale = append(stale, name)
			}
		}
		return stale, err
	}) {
		if answer.Err != nil {
			return "", answer.Err
		} else if answer.Value != nil {
			return fmt.Sprintf("%s to hear of %s", answer.Instance, strings.Join(answer.Value, ", ")), nil
		}
	}
	return "", nil
}
