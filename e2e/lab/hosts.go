package lab

import (
	"context"
	"path/filepath"
)

var labNodes = []string{"node1", "node2"}

// InNode runs a command inside node1 or node2, which see the machine's /usr, and
// returns its standard output.
func (c *Cluster) InNode(ctx context.Context, node string, command ...string) (string, error) {
	return c.script(ctx, append([]string{"node", node}, command...)...)
}

// NodePath returns where a file of a node's disk is on the machine. A node's
// /run is not on its disk.
func (c *Cluster) NodePath(node, path string) string {
	return filepath.Join(c.Dir, node, "root", path)
}

// LogPath returns the path of a daemon's log.
func (c *Cluster) LogPath(host, daemon string) string {
	if host == Fabric {
		return filepath.Join(c.Dir, Fabric, daemon+".log")
	}
	return c.NodePath(host, "/var/log/"+daemon+".log")
}

// StopDaemon kills a daemon, such as Fabric's "kube-apiserver" or node1's
// "kubelet" or "runtime", and keeps it down until StartDaemon, through a reboot too.
func (c *Cluster) StopDaemon(ctx context.Context, host, daemon string) error {
	_, err := c.script(ctx, "stop", host, daemon)
	return err
}

// StartDaemon lets a stopped daemon start again. It does not wait for it.
func (c *Cluster) StartDaemon(ctx context.Context, host, daemon string) error {
	_, err := c.script(ctx, "start", host, daemon)
	return err
}

// PowerOff cuts a node's power. Its processes, network namespaces and /run are
// lost; its disk and its API objects stay.
func (c *Cluster) PowerOff(ctx context.Context, node string) error {
	_, err := c.script(ctx, "poweroff", node)
	return err
}

// PowerOn boots a node after PowerOff. It does not wait for the kubelet.
func (c *Cluster) PowerOn(ctx context.Context, node string) error {
	_, err := c.script(ctx, "poweron", node)
	return err
}

// Reboot is PowerOff and PowerOn.
func (c *Cluster) Reboot(ctx context.Context, node string) error {
	if err := c.PowerOff(ctx, node); err != nil {
		return err
	}
	return c.PowerOn(ctx, node)
}
