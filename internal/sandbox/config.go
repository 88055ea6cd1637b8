package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// EnvStateDir is the variable that names the sandbox's state directory.
const EnvStateDir = "AMBIENTD_SANDBOX"

// Config describes a sandbox.
type Config struct {
	// StateDir holds the sandbox's sockets, keys and logs. It must be missing,
	// empty, or left by a sandbox that no longer runs.
	StateDir string
	// Manifests is the directory that stands in for the API server. It is
	// followed and never written.
	Manifests string
	// Binaries is the directory of ambientd's four programs. If it is empty,
	// they are looked for beside the running program and then on PATH.
	Binaries string
	// Backend is the agent's capture backend; empty leaves the agent's default.
	Backend string

	Agent, Control, Proxy Program
	// NodeProxy replaces Proxy on the nodes that it names.
	NodeProxy map[string]Program

	// Attached ends the sandbox when the process that started it ends.
	Attached bool
	// Progress, if set, is told of each step of the start.
	Progress func(step string) `json:"-"`
}

// Program changes how one part of the mesh is run.
type Program struct {
	Path string   // empty means ambientd's own program
	Args []string // added after the sandbox's own arguments
	Env  []string // KEY=VALUE, added after the sandbox's own variables
}

// DefaultStateDir returns $AMBIENTD_SANDBOX, or else the user's own directory.
func DefaultStateDir() string {
	if dir := os.Getenv(EnvStateDir); dir != "" {
		return dir
	}
	return filepath.Join(os.TempDir(), fmt.Sprintf("ambientd-sandbox-%d", os.Getuid()))
}

// plan is a Config with every path made absolute, as the supervisor receives it.
type plan struct {
	Config
	Supervisor, Plugin string
	// OwnProxy is our proxy, for a restart that goes back to it. It is empty if
	// every node runs another one and ours is not installed.
	OwnProxy string
}

func (c Config) plan() (p plan, err error) {
	p.Config = c
	switch c.Backend {
	case "", "auto", "nftables":
	case "ebpf":
		if os.Geteuid() != 0 {
			return p, errors.New("the ebpf backend needs root: use sudo, or the nftables backend")
		}
	default:
		return p, fmt.Errorf("unknown backend %q: choose nftables, ebpf or auto", c.Backend)
	}
	if p.StateDir, err = filepath.Abs(c.StateDir); err != nil {
		return p, err
	}
	if p.Manifests, err = filepath.Abs(c.Manifests); err != nil {
		return p, err
	}
	if info, err := os.Stat(p.Manifests); err != nil {
		return p, fmt.Errorf("reading the manifests: %w", err)
	} else if !info.IsDir() {
		return p, fmt.Errorf("%s is a file: name the directory that holds the manifests", c.Manifests)
	}
	if rel, err := filepath.Rel(p.StateDir, p.Manifests); err == nil && filepath.IsLocal(rel) {
		return p, fmt.Errorf("the manifests are inside the state directory %s, which is emptied when the sandbox goes down: choose another", p.StateDir)
	}

	find := func(path, own string) string {
		if err == nil {
			path, err = findProgram(path, c.Binaries, own)
		}
		return path
	}
	p.Supervisor = find("", "ambientctl")
	p.Plugin = find("", "ambient-cni")
	p.Agent.Path = find(c.Agent.Path, "ambientd")
	p.Control.Path = find(c.Control.Path, "ambientd")
	p.Proxy.Path = find(c.Proxy.Path, "ambient-proxy")
	p.NodeProxy = make(map[string]Program, len(c.NodeProxy))
	for node, proxy := range c.NodeProxy {
		proxy.Path = find(proxy.Path, "ambient-proxy")
		p.NodeProxy[node] = proxy
	}
	p.OwnProxy, _ = findProgram("", c.Binaries, "ambient-proxy")
	return p, err
}

// findProgram returns the absolute name of path or, if path is empty, of our
// program called own.
func findProgram(path, dir, own string) (string, error) {
	candidates := []string{path}
	if path == "" && dir != "" {
		candidates = []string{filepath.Join(dir, own)}
	} else if path == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		candidates = []string{filepath.Join(filepath.Dir(self), own), own}
		if own == "ambientctl" {
			candidates = []string{self}
		}
	}
	var err error
	for _, candidate := range candidates {
		var found string
		if found, err = exec.LookPath(candidate); err == nil {
			return filepath.Abs(found)
		}
	}
	if len(candidates) > 1 {
		return "", fmt.Errorf("%s is neither beside ambientctl nor on PATH: run \"make build\", or \"go install ./cmd/...\"", own)
	}
	return "", fmt.Errorf("finding the program to run as %s: %w", own, err)
}
