package cniinstall

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/ambientd/ambientd/cniserver"
)

// Uninstall takes the plugin out of every configuration, and deletes the files
// that an installer created. It works whatever mode installed them, and without
// Run. Once it is called, Run installs nothing more.
//
// The binary stays, and lets every call through. Runtimes and wrappers keep
// chains where we cannot see them, and a missing plugin fails even DEL.
func (in *Installer) Uninstall() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.uninstalled = true
	in.unready.Store(&errUninstalled)

	retireErr := in.retireBinary()
	err := in.removeEntries()
	for range 3 {
		if errors.Is(err, errChanged) {
			err = in.removeEntries()
		}
	}
	if err := errors.Join(retireErr, err, in.checkLeftovers()); err != nil {
		return fmt.Errorf("uninstalling the CNI plugin: %w", err)
	}
	removeTemporaries(in.config.ConfDir, in.config.BinDir)
	if in.config.RemoveBinary {
		if err := in.removeBinary(); err != nil {
			return fmt.Errorf("removing the CNI plugin's binary: %w", err)
		}
	}
	in.config.Logger.Info("uninstalled the CNI plugin")
	return nil
}

// retireBinary leaves a plugin that waits for no agent.
func (in *Installer) retireBinary() error {
	// An earlier release's plugin does not know the marker, or may have been deleted.
	if !in.binary.current() {
		if err := in.binary.install(); err != nil {
			in.config.Logger.Warn("cannot leave this release's CNI plugin on the node", "error", err)
		}
	}
	if !exists(in.binary.target) {
		return nil
	}
	return writeFile(in.binary.marker(), bytes.NewReader(nil), 0o644, os.Rename)
}

// checkLeftovers returns an error if a file still names a plugin that is missing, or may wait for an agent.
func (in *Installer) checkLeftovers() error {
	n, err := in.readNode()
	if namer := n.holding(marshal(cniserver.PluginType)); namer != "" && !in.binary.current() {
		return fmt.Errorf("%s still names the plugin, and this release's could not be copied from %s; new pods may not start", namer, in.binary.source)
	}
	return err
}

func (in *Installer) removeBinary() error {
	n, err := in.readNode()
	if err != nil {
		return err
	}
	if namer := n.holding(marshal(cniserver.PluginType)); namer != "" {
		in.config.Logger.Warn("left the CNI plugin's binary, since a file still names it", "file", namer)
		return nil
	}
	if err := removeIfPresent(in.binary.target); err != nil {
		return err
	}
	return removeIfPresent(in.binary.marker())
}

func (in *Installer) removeEntries() error {
	n, err := in.readAndRepoint()
	if err != nil {
		return err
	}
	var errs []error
	for _, f := range n.files {
		if err := in.removeEntry(n, f); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", in.path(f.name), err))
		}
	}
	return errors.Join(errs...)
}

func (in *Installer) removeEntry(n node, f file) error {
	path := in.path(f.name)
	rest, original := f.list.without(plugin.isOurs), f.origin().Replaces
	wasSingle := isConfigName(original) && !isListName(original) && stem(original) == stem(f.name)
	switch {
	case n.created(f):
		if err := in.rehomeSidecars(n, f); err != nil {
			return err
		}
		return removeIfPresent(path)
	case f.broken != nil && bytes.Contains(f.data, marshal(cniserver.PluginType)):
		return fmt.Errorf("it names the plugin but cannot be edited: %w", f.broken)
	case len(rest.plugins) == len(f.list.plugins):
		return nil
	case len(rest.plugins) == 0:
		in.config.Logger.Warn("left a CNI configuration that holds only the plugin, since ambientd did not create it", "path", path)
		return nil
	case len(rest.plugins) == 1 && wasSingle && n.holding(pathEnd(f.name)) == "":
		// If the primary CNI has written its file again, that one is newer.
		if _, back := n.file(original); !back {
			data := append(bytes.Clone(rest.plugins[0].text), '\n')
			if err := writeConfig(in.path(original), nil, data, f.mode); err != nil {
				return err
			}
		}
		return removeIfPresent(path)
	default:
		return writeConfig(path, f.data, rest.bytes(), f.mode)
	}
}

// rehomeSidecars moves an istio-cni entry that only the owned file holds into the
// primary's file, so that new sidecar pods go on being captured.
func (in *Installer) rehomeSidecars(n node, owned file) error {
	sidecars, has := in.config.foreign(owned.list).find(plugin.isIstio)
	primary, exists := n.file(owned.origin().CopyOf)
	if _, inherited := primary.list.find(plugin.isIstio); !has || inherited || !n.istioBinary {
		return nil
	}
	in.config.Logger.Warn("istio-cni installed itself in the file that is being deleted; restart it", "file", owned.name)
	if !exists || primary.broken != nil || !isListName(primary.name) {
		return nil
	}
	return writeConfig(in.path(primary.name), primary.data, primary.list.with(sidecars).bytes(), primary.mode)
}
