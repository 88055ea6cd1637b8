package cniserver

import (
	"cmp"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"
)

// PluginType is the plugin's "type" in a CNI configuration, and so the name of
// its binary.
const PluginType = "ambient-cni"

// UninstalledSuffix, added to the path of the plugin's binary, names a file whose
// presence means that no agent will come. Calls that get no answer then succeed.
// It lies beside the binary because it must survive a reboot.
const UninstalledSuffix = ".uninstalled"

// PluginConfig holds the plugin's own keys in a CNI configuration. The zero
// value works.
type PluginConfig struct {
	// AgentSocket is the agent's socket on the host. The default is [DefaultSocket].
	AgentSocket string `json:"agent_socket,omitempty"`
	// ExcludeNamespaces start their pods without the agent. The namespaces of
	// whatever the agent needs in order to answer belong here.
	ExcludeNamespaces []string `json:"exclude_namespaces,omitempty"`
	// AgentTimeout is how long ADD waits for the agent. The default is 30 seconds.
	AgentTimeout Duration `json:"agent_timeout,omitempty"`
	// StatusGrace is how long the agent may be unavailable before STATUS fails,
	// which makes the node NotReady and in time evicts its pods. By default STATUS
	// never fails.
	StatusGrace Duration `json:"status_grace,omitempty"`
	// LogLevel is debug, info, warn or error. The default is info.
	LogLevel string `json:"log_level,omitempty"`
}

// Validate returns an error that names the first key with a bad value.
func (c PluginConfig) Validate() error {
	if c.AgentSocket != "" && !filepath.IsAbs(c.AgentSocket) {
		return fmt.Errorf("agent_socket %q is not an absolute path", c.AgentSocket)
	}
	if c.AgentTimeout < 0 {
		return fmt.Errorf("agent_timeout %v is negative", time.Duration(c.AgentTimeout))
	}
	if c.StatusGrace < 0 {
		return fmt.Errorf("status_grace %v is negative", time.Duration(c.StatusGrace))
	}
	if _, err := c.level(); err != nil {
		return fmt.Errorf("log_level %q is not debug, info, warn or error", c.LogLevel)
	}
	return nil
}

func (c PluginConfig) level() (slog.Level, error) {
	var level slog.Level
	err := level.UnmarshalText([]byte(cmp.Or(c.LogLevel, "info")))
	return level, err
}

func (c PluginConfig) withDefaults() PluginConfig {
	c.AgentSocket = cmp.Or(c.AgentSocket, DefaultSocket)
	c.AgentTimeout = cmp.Or(c.AgentTimeout, Duration(30*time.Second))
	return c
}

// Duration is a [time.Duration] that JSON holds as text, such as "30s".
type Duration time.Duration

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}
