package ambient

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// CleanupResult counts what [Cleanup] or [HandBack] did.
type CleanupResult struct {
	// Freed pods lost their rules, and HandedBack pods are now captured by istio-cni alone.
	Freed, HandedBack int
	// Legacy pods hold istio-cni's legacy iptables rules, which only istio-cni or a restart removes.
	Legacy int
	// Unannotated pods lost their annotation.
	Unannotated int
	// APIError is why annotations could not be removed. The node is clean all the same.
	APIError error
}

// Cleanup frees a node whose agent is gone. It removes the plugin, the rules in
// every pod and the host's rules, and then the pods' annotations if it can
// reach the API. A pod that istio-cni has captured stays captured by it. It is
// safe to call again.
func Cleanup(ctx context.Context, args AmbientArgs) (CleanupResult, error) {
	c, err := newCleaner(&args)
	if err != nil {
		return CleanupResult{}, err
	}
	defer func() { _ = c.close() }()
	err = errors.Join(c.removePlugin(), c.removePodRules(true), c.removeHostRules())
	c.result.APIError = c.removeAnnotations(ctx)
	return c.result, err
}

// HandBack leaves a node whose agent is gone to istio-cni. Each pod keeps its
// annotation, and keeps our rules until istio-cni has written its own. HandBack
// waits for that until ctx ends, and only then removes the plugin and the
// host's rules.
func HandBack(ctx context.Context, args AmbientArgs) (CleanupResult, error) {
	c, err := newCleaner(&args)
	if err != nil {
		return CleanupResult{}, err
	}
	defer func() { _ = c.close() }()
	for {
		err := c.removePodRules(false)
		if err == nil {
			return c.result, errors.Join(c.removePlugin(), c.removeHostRules())
		}
		if !pace.Sleep(ctx, 500*time.Millisecond) {
			return c.result, fmt.Errorf("these pods keep their rules; is istio-cni running, with reconcileIptablesOnStartup? %w", err)
		}
	}
}

// cleaner works on a node through a data plane that serves no proxy.
type cleaner struct {
	*MeshDataplane
	result CleanupResult
}

func newCleaner(args *AmbientArgs) (*cleaner, error) {
	args.fillDefaults()
	if args.StatusSocket != "" && agentAnswers(args.StatusSocket) {
		return nil, fmt.Errorf("an agent is running on %s and would undo the cleanup; remove it from the node first", args.StatusSocket)
	}
	// Removal handles both backends, whichever is named here.
	args.Backend = redirect.Auto
	dataplane, err := newMeshDataplane(args, nil)
	return &cleaner{MeshDataplane: dataplane}, err
}

func (c *cleaner) removePlugin() error {
	if c.args.Installer == nil {
		return nil
	}
	return c.args.Installer.Uninstall()
}

// removePodRules goes by the kernel alone, so it needs no list of pods. With
// free unset, it leaves alone any pod that istio-cni does not capture.
func (c *cleaner) removePodRules(free bool) error {
	_, dirErr := os.Stat(c.args.NetnsDir)
	if _, procErr := os.Stat(c.args.ProcDir); dirErr != nil && procErr != nil {
		return fmt.Errorf("look for pods: %w", errors.Join(dirErr, procErr))
	}
	var err error
	seen := map[netns.ID]bool{c.host.ID(): true}
	for path := range namespacePaths(c.args) {
		if id, ok := idAt(path); !ok || seen[id] {
			continue
		}
		ns, openErr := netns.Open(path)
		if openErr != nil {
			continue // It has gone, or it is not a pod's namespace.
		}
		seen[ns.ID()] = true
		if removeErr := c.removeFrom(ns, free); removeErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", path, removeErr))
		}
		_ = ns.Close()
	}
	return err
}

func (c *cleaner) removeFrom(ns *netns.NS, free bool) error {
	held, err := c.rules.Inspect(ns)
	if err != nil || held.Backend == "" {
		return err
	}
	count, remove := &c.result.HandedBack, c.rules.HandBack
	switch {
	case held.IstioLegacy && free:
		count = &c.result.Legacy
	case !held.Istio && free:
		count, remove = &c.result.Freed, c.rules.Remove
	}
	if err := remove(ns); err != nil {
		return err
	}
	*count++
	return nil
}

// removeAnnotations strips the annotation from each pod that nobody captures.
func (c *cleaner) removeAnnotations(ctx context.Context) error {
	if c.args.NodeName == "" {
		return errors.New("the node's name is not set")
	}
	client, err := c.args.connect()
	if err != nil {
		return err
	}
	pods, err := kube.List(ctx, client, resource.Pods, resource.Filter{Node: c.args.NodeName})
	if err != nil {
		return err
	}
	var wanted []netns.Pod
	for _, pod := range pods {
		if isAnnotated(pod) {
			wanted = append(wanted, netns.Pod{UID: runtimeUID(pod), IPs: statusIPs(pod)})
		}
	}
	found := c.search(wanted)
	defer found.close()
	for _, pod := range pods {
		if !isAnnotated(pod) || c.isCaptured(found.found[runtimeUID(pod)]) {
			continue
		}
		patch := kube.Metadata{Annotations: map[string]*string{status.Annotation: nil}}
		if err := client.PatchPod(ctx, pod.Namespace, pod.Name, pod.UID, patch); err != nil && !isPodGone(err) {
			return err
		}
		c.result.Unannotated++
	}
	return nil
}

func (c *cleaner) isCaptured(ns *podNetns) bool {
	return ns != nil && c.readCapturer(ns).rules != rulesAbsent
}
