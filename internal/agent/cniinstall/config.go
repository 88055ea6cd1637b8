package cniinstall

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ambientd/ambientd/cniserver"
)

const (
	// DefaultOwnedName sorts before the files of the common CNIs.
	DefaultOwnedName = "00-ambientd.conflist"
	// defaultStandaloneName sorts after them: it is no network by itself.
	defaultStandaloneName = "YYY-ambient-cni.conf"
)

// Mode is how the plugin gets into the runtime's chain.
type Mode int

const (
	// Owned keeps a copy of the primary CNI's file, with the plugin added, under
	// a name that sorts first. The primary can rewrite its own file at any time
	// without opening a gap.
	Owned Mode = iota
	// Chained adds the plugin to the primary CNI's file.
	Chained
	// Standalone writes a file with only the plugin, for Multus to call.
	Standalone
)

func (m Mode) String() string { return [...]string{"owned", "chained", "standalone"}[m] }

// IstioEntry is what becomes of istio-cni's entry in the chain.
type IstioEntry string

const (
	// IstioAuto drops an entry that has ambient mode on, and keeps one that only
	// serves sidecars.
	IstioAuto   IstioEntry = "auto"
	IstioKeep   IstioEntry = "keep"
	IstioRemove IstioEntry = "remove"
)

// Config configures an [Installer]. Only BinDir and ConfDir are required.
type Config struct {
	// BinarySource is the plugin to copy; by default, the one beside this program.
	BinarySource string
	// BinDir and ConfDir are the runtime's directories, as this process sees them.
	BinDir, ConfDir string
	Mode            Mode
	// ConfName is the primary CNI's file, or the file to create when standalone.
	// By default the primary's is the one that the runtime would choose.
	ConfName string
	// OwnedName is the file to create in owned mode.
	OwnedName string
	// NetworkConfig is a JSON object whose keys are laid over the plugin's entry.
	NetworkConfig string
	// GroupRead gives new files mode 0640 in place of 0600.
	GroupRead bool
	// RemoveBinary deletes the plugin at an uninstall, unless a file names it. It is
	// unsafe under CRI-O and Multus, which tear a pod down with a chain that they cached.
	RemoveBinary bool
	IstioEntry   IstioEntry
	Plugin       cniserver.PluginConfig
	Logger       *slog.Logger
	Metrics      prometheus.Registerer
}

// ConfigFromEnv reads the installer's environment variables, which have
// istio-cni's names wherever it has the setting. The paths are the agent's flags.
func ConfigFromEnv(getenv func(string) string) (Config, error) {
	var errs []error
	text := func(name string) string { return strings.TrimSpace(getenv(name)) }
	boolean := func(name string, unset bool) bool {
		if text(name) == "" {
			return unset
		}
		value, err := strconv.ParseBool(text(name))
		if err != nil {
			errs = append(errs, fmt.Errorf("%s is %q, and must be true or false", name, text(name)))
		}
		return value
	}
	c := Config{
		ConfName:      text("CNI_CONF_NAME"),
		OwnedName:     cmp.Or(text("ISTIO_OWNED_CNI_CONFIG_FILENAME"), text("ISTIO_OWNED_CNI_CONF_FILENAME")),
		NetworkConfig: text("CNI_NETWORK_CONFIG"),
		GroupRead:     boolean("CNI_CONF_GROUP_READ", false),
		RemoveBinary:  !boolean("CNI_KEEP_BINARY", true),
		IstioEntry:    IstioEntry(text("ISTIO_CNI_ENTRY")),
	}
	switch chained, owned := boolean("CHAINED_CNI_PLUGIN", true), boolean("ISTIO_OWNED_CNI_CONFIG", true); {
	case !chained:
		c.Mode = Standalone
	case !owned:
		c.Mode = Chained
	}
	if path := text("CNI_NETWORK_CONFIG_FILE"); path != "" {
		data, err := readBounded(path)
		switch {
		case c.NetworkConfig != "":
			errs = append(errs, errors.New("set only one of CNI_NETWORK_CONFIG and CNI_NETWORK_CONFIG_FILE"))
		case err != nil:
			errs = append(errs, fmt.Errorf("reading CNI_NETWORK_CONFIG_FILE: %w", err))
		}
		c.NetworkConfig = string(data)
	}
	return c, errors.Join(errs...)
}

func (c Config) withDefaults() (Config, error) {
	if c.BinarySource == "" {
		self, err := os.Executable()
		if err != nil {
			return c, fmt.Errorf("looking for the plugin beside this program: %w", err)
		}
		c.BinarySource = filepath.Join(filepath.Dir(self), cniserver.PluginType)
	}
	c.OwnedName = cmp.Or(c.OwnedName, DefaultOwnedName)
	c.IstioEntry = cmp.Or(c.IstioEntry, IstioAuto)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	if c.Mode == Standalone {
		c.ConfName = cmp.Or(c.ConfName, defaultStandaloneName)
	}

	switch {
	case c.Mode < Owned || c.Mode > Standalone:
		return c, fmt.Errorf("unknown install mode %d", int(c.Mode))
	case c.ConfName != "" && (filepath.Base(c.ConfName) != c.ConfName || !isConfigName(c.ConfName)):
		return c, fmt.Errorf("CNI_CONF_NAME is %q, and must be a file name that ends in .conflist, .conf or .json", c.ConfName)
	case filepath.Base(c.OwnedName) != c.OwnedName || !isListName(c.OwnedName):
		return c, fmt.Errorf("ISTIO_OWNED_CNI_CONFIG_FILENAME is %q, and must be a file name that ends in .conflist", c.OwnedName)
	case c.Mode == Owned && c.ConfName == c.OwnedName:
		return c, fmt.Errorf("CNI_CONF_NAME names the primary CNI's file, so it cannot be the owned file %q", c.OwnedName)
	case c.IstioEntry != IstioAuto && c.IstioEntry != IstioKeep && c.IstioEntry != IstioRemove:
		return c, fmt.Errorf("ISTIO_CNI_ENTRY is %q, and must be auto, keep or remove", c.IstioEntry)
	}
	return c, nil
}
