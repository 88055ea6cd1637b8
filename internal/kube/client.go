// Package kube reads and writes Kubernetes objects, on an API server or in a
// directory of manifests that stands in for one. Callers cannot tell the two
// apart: the same informers run, and errors are Kubernetes API errors in both.
//
// It talks REST with a scheme of its own few kinds. The generated clientset
// would link and register every API group in each node's agent.
package kube

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/ambientd/ambientd/internal/kube/manifests"
	"github.com/ambientd/ambientd/internal/kube/resource"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// Config tells where the objects are.
type Config struct {
	// Kubeconfig and Context choose an API server. Without them the client uses
	// $KUBECONFIG, ~/.kube/config or the pod's own account.
	Kubeconfig, Context string
	// Manifests is a directory to read in place of an API server.
	Manifests string
	// StateDir takes what is written in manifest mode.
	StateDir string
	// Writer names this program in events and in overlay files.
	Writer string
	// Timeout, unless it is 0, bounds each call to an API server. It is for clients that watch nothing.
	Timeout time.Duration
	Log     *slog.Logger
}

// AddFlags binds the flags that every daemon shares.
func (c *Config) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&c.Kubeconfig, "kubeconfig", c.Kubeconfig, "kubeconfig `file` (default: $KUBECONFIG, ~/.kube/config or the pod's account)")
	flags.StringVar(&c.Manifests, "manifests", c.Manifests, "read this `directory` of manifests in place of an API server")
	flags.StringVar(&c.StateDir, "state-dir", c.StateDir, "with --manifests, the `directory` for what would be written to the API server")
}

// backend is an API server or a manifest directory.
type backend interface {
	Run(ctx context.Context) error
	ListWatch(r *resource.Type, f resource.Filter) cache.ListerWatcher
	List(ctx context.Context, r *resource.Type, f resource.Filter) (runtime.Object, error)
	Get(ctx context.Context, k resource.Key) (resource.Instance, error)
	Create(ctx context.Context, r *resource.Type, o resource.Instance) (resource.Instance, error)
	Update(ctx context.Context, r *resource.Type, o resource.Instance) (resource.Instance, error)
	Delete(ctx context.Context, k resource.Key) error
	// Patch applies a JSON merge patch. A UID or resourceVersion in it is a precondition.
	Patch(ctx context.Context, k resource.Key, subresource string, patch []byte) error
	Evict(ctx context.Context, k resource.Key, uid types.UID) error
}

// Client gives access to one cluster. It is safe for concurrent use.
type Client struct {
	backend backend
	writer  string
	log     *slog.Logger
	events  chan *corev1.Event

	mu      sync.Mutex
	pending []func(context.Context) // informers that Run has yet to start
	synced  []func() bool
	added   pace.Signal
}

// New returns a client. It starts nothing and does not contact the API server.
func New(cfg Config) (*Client, error) {
	c := &Client{
		writer: cmp.Or(cfg.Writer, "ambientd"),
		log:    cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
		events: make(chan *corev1.Event, eventQueueLength),
		added:  pace.NewSignal(),
	}
	var err error
	switch {
	case cfg.Manifests == "":
		c.backend, err = newAPIServer(cfg, c.log)
	case cfg.Kubeconfig != "":
		err = errors.New("give --kubeconfig or --manifests, not both")
	case cfg.StateDir == "":
		err = errors.New("--manifests needs --state-dir, since the manifests themselves are never changed")
	default:
		c.backend, err = manifests.Open(cfg.Manifests, cfg.StateDir, c.writer, c.log)
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Run keeps the informers up to date and sends events until ctx ends.
func (c *Client) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.backend.Run(ctx) })
	group.Go(func() error { c.sendEvents(ctx); return nil })
	for {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-c.added:
		}
		c.mu.Lock()
		for _, run := range c.pending {
			group.Go(func() error { run(ctx); return nil })
		}
		c.pending = nil
		c.mu.Unlock()
	}
}

// WaitForSync returns once every informer made so far has listed its objects
// and its handlers have seen them, or with an error when ctx ends.
func (c *Client) WaitForSync(ctx context.Context) error {
	c.mu.Lock()
	waiting := slices.Clone(c.synced)
	c.mu.Unlock()
	return wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(context.Context) (bool, error) {
		waiting = slices.DeleteFunc(waiting, func(synced func() bool) bool { return synced() })
		return len(waiting) == 0, nil
	})
}

// Manifests reports whether a directory stands in for the API server.
func (c *Client) Manifests() bool {
	_, ok := c.backend.(*manifests.Directory)
	return ok
}

// Problems lists the manifests that are broken now.
func (c *Client) Problems() []error {
	if d, ok := c.backend.(*manifests.Directory); ok {
		return d.Problems()
	}
	return nil
}

// REST returns the API server's address and credentials, or nil in manifest mode.
func (c *Client) REST() *rest.Config {
	if a, ok := c.backend.(*apiServer); ok {
		return rest.CopyConfig(a.config)
	}
	return nil
}
