package cniserver

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/ns"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
)

const (
	// DEL and GC succeed whatever the agent does. In DEL it may first wait for the pod's last bytes to be delivered.
	delTimeout, gcTimeout = 25 * time.Second, 5 * time.Second
	// queryTimeout bounds CHECK and STATUS. It is short because the runtime waits for them.
	queryTimeout = 2 * time.Second
	// outageSuffix names the file, beside the socket, whose age is how long
	// STATUS has been getting no good answer.
	outageSuffix = ".down"
)

// Plugin returns the commands of a chained CNI plugin that leaves its work to a
// [Server]. Pass them to [skel.PluginMainFuncs]. The result of ADD is written
// to stdout.
func Plugin(stdout io.Writer) skel.CNIFuncs {
	return skel.CNIFuncs{
		Add:    command(commandAdd, func(c *invocation) error { return c.add(stdout) }),
		Del:    command(commandDel, (*invocation).del),
		Check:  command(commandCheck, (*invocation).check),
		GC:     command(commandGC, (*invocation).gc),
		Status: command(commandStatus, (*invocation).status),
	}
}

// invocation is one run of the plugin.
type invocation struct {
	input
	agent *agent
}

func command(name string, run func(*invocation) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		in, err := parseInput(args)
		c := &invocation{input: in, agent: newAgent(in.config)}
		c.agent.log = c.agent.log.With("command", name)
		if in.sandbox.PodName != "" {
			c.agent.log = c.agent.log.With("pod", in.sandbox.PodNamespace+"/"+in.sandbox.PodName)
		}
		if err == nil {
			err = run(c)
		}
		if err != nil && (name == commandDel || name == commandGC) {
			// Failing would leave the pod terminating for ever. The agent also
			// releases a pod when Kubernetes says that it is gone.
			c.agent.log.Warn("released without the node agent", "error", err)
			err = nil
		} else if err != nil {
			c.agent.log.Error("CNI call failed", "error", err)
		}
		// Without a readable configuration there is no telling where the agent is.
		if in.config.AgentSocket != "" {
			c.agent.flush()
		}
		return err
	}
}

// exempt reports whether the call is settled without the agent. The agent and
// the proxy start in pods too, and must not wait for themselves.
func (c *invocation) exempt() bool {
	switch s := c.sandbox; {
	case s.PodName == "" || s.PodNamespace == "":
		c.agent.log.Debug("passed a container that is not a Kubernetes pod", "container", s.ContainerID)
	case slices.Contains(c.config.ExcludeNamespaces, s.PodNamespace):
		c.agent.log.Debug("passed a pod in an excluded namespace")
	default:
		return false
	}
	return true
}

func (c *invocation) add(stdout io.Writer) error {
	if !c.exempt() {
		// skel makes this check only after the work is done.
		if isHost, err := ns.CheckNetNS(c.sandbox.Netns); err != nil {
			return err
		} else if isHost {
			return types.NewError(types.ErrInvalidNetNS, "refusing to capture the host's network namespace", c.sandbox.Netns)
		}
		c.agent.log.Debug("asking the node agent", "netns", c.sandbox.Netns, "ips", c.sandbox.IPs)
		if err := c.agent.insist(request{Command: commandAdd, Sandbox: c.sandbox}, time.Duration(c.config.AgentTimeout)); err != nil {
			return err
		}
	}
	_, err := stdout.Write(c.result)
	return err
}

// check fails only for a fault that the agent has found. CRI-O checks each
// sandbox in turn when it starts, and a pod that fails is recreated.
func (c *invocation) check() error {
	if c.exempt() {
		return nil
	}
	err := c.agent.askOnce(request{Command: commandCheck, Sandbox: c.sandbox}, c.atMost(queryTimeout))
	if verdict, ok := errors.AsType[*types.Error](err); ok && verdict.Code != types.ErrTryAgainLater {
		return verdict
	}
	if err != nil {
		c.agent.log.Info("passed a pod unchecked", "error", err)
	}
	return nil
}

func (c *invocation) del() error {
	if c.exempt() {
		return nil
	}
	return c.agent.askOnce(request{Command: commandDel, Sandbox: c.sandbox}, c.atMost(delTimeout))
}

func (c *invocation) gc() error {
	if !c.validListed {
		// Reading a missing list as an empty one would release every pod.
		c.agent.log.Warn("ignored a GC call that does not list the valid attachments")
		return nil
	}
	return c.agent.askOnce(request{Command: commandGC, Network: c.sandbox.Network, Valid: c.valid}, c.atMost(gcTimeout))
}

// status fails only in a lasting outage, and only if StatusGrace asks for that.
// The runtime turns a failure into a NotReady node, whose pods leave their
// Services and are later evicted, although they run well without an agent.
func (c *invocation) status() error {
	if c.config.StatusGrace == 0 || uninstalled() {
		return nil
	}
	marker := c.config.AgentSocket + outageSuffix
	err := c.agent.askOnce(request{Command: commandStatus}, c.atMost(queryTimeout))
	if err == nil {
		os.Remove(marker)
		return nil
	}
	if since, markErr := touchOnce(marker); markErr == nil && time.Since(since) < time.Duration(c.config.StatusGrace) {
		c.agent.log.Debug("the node agent is unavailable, but within its grace period", "error", err)
		return nil
	}
	return types.NewError(types.ErrPluginNotAvailable, "the ambientd agent on this node cannot take new pods", err.Error())
}

func (c *invocation) atMost(limit time.Duration) time.Duration {
	return min(limit, time.Duration(c.config.AgentTimeout))
}

// touchOnce creates an empty file unless it exists, and returns when it was made.
func touchOnce(path string) (time.Time, error) {
	info, err := os.Stat(path)
	if err == nil {
		return info.ModTime(), nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return time.Time{}, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return time.Time{}, err
	}
	return time.Now(), os.WriteFile(path, nil, 0o600)
}
