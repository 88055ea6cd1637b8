package ztunnelapi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"sync"
	"time"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// New pods wait while the proxy is away, and dialling a local socket costs
	// little, so the pause between attempts stays short.
	minRedial = 10 * time.Millisecond
	maxRedial = 500 * time.Millisecond
)

var errNoSnapshot = errors.New("waiting for the node agent's list of pods")

// Handler is the proxy behind a [Client]. Its methods are called one at a time,
// and should return well within the agent's timeout of 5 seconds.
type Handler interface {
	// AddWorkload starts serving a pod. It owns netns, even if it fails. Known
	// pods are added again after every reconnection: the same namespace (by
	// [os.SameFile]) should change nothing, and another one replaces the old.
	AddWorkload(w Workload, netns *os.File) error
	// DeleteWorkload stops serving a pod, which may be unknown.
	DeleteWorkload(uid string)
	// RetainWorkloads ends a snapshot: it stops serving every pod that is not in
	// uids. The handler may keep the map.
	RetainWorkloads(uids map[string]bool)
}

// ClientConfig configures a [Client]. Only Handler is required.
type ClientConfig struct {
	// Path is the agent's socket. The default is [DefaultSocket].
	Path    string
	Handler Handler
	// RetryInterval is the time between attempts to add a pod that the handler
	// has refused. The default is 5 seconds.
	RetryInterval time.Duration
	Logger        *slog.Logger
}

// Client is the proxy's end of ZDS. Losing the agent changes nothing for the
// pods that are being served.
type Client struct {
	config     ClientConfig
	synced     chan struct{}
	markSynced func()

	mu      sync.Mutex
	unready error
	failed  map[string]error
}

// NewClient returns a Client that dials nothing until Run.
func NewClient(config ClientConfig) *Client {
	config.Path = cmp.Or(config.Path, DefaultSocket)
	config.RetryInterval = cmp.Or(config.RetryInterval, 5*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	synced := make(chan struct{})
	return &Client{
		config:     config,
		synced:     synced,
		markSynced: sync.OnceFunc(func() { close(synced) }),
		unready:    errNoSnapshot,
		failed:     map[string]error{},
	}
}

// Run stays connected to the agent until ctx ends, and then returns nil. The
// handler is not called after that, and its pods are left as they are.
func (c *Client) Run(ctx context.Context) error {
	redial := pace.Backoff{First: minRedial, Max: maxRedial}
	for {
		synced, err := c.connect(ctx)
		if ctx.Err() != nil {
			c.setUnready(errors.New("the proxy has left the node agent"))
			return nil
		}
		c.setUnready(fmt.Errorf("not connected to the node agent: %w", err))
		if synced {
			redial.Reset()
		}
		if redial.IsReset() {
			c.config.Logger.Warn("not connected to the node agent; retrying", "path", c.config.Path, "error", err)
		}
		redial.Sleep(ctx)
	}
}

// connect runs one connection to its end, and reports whether it got as far as
// a whole snapshot.
func (c *Client) connect(ctx context.Context) (synced bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	conn, err := nodesock.Dial(network, c.config.Path)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	c.setUnready(errNoSnapshot)
	f := newFollower(c)
	defer f.abandonRetries()
	err = f.follow(conn)
	return f.snapshot == nil, err
}

// Ready returns nil while the client is connected and has had a whole snapshot,
// and otherwise the reason. A pod that cannot be served does not count against
// it; see Failed.
func (c *Client) Ready() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unready
}

// Synced returns a channel that is closed after the first snapshot.
func (c *Client) Synced() <-chan struct{} { return c.synced }

// Failed returns, by UID, the last error of each pod that is being retried.
func (c *Client) Failed() map[string]error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.failed)
}

func (c *Client) setUnready(reason error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unready = reason
}

func (c *Client) setFailed(uid string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		delete(c.failed, uid)
	} else {
		c.failed[uid] = err
	}
}
