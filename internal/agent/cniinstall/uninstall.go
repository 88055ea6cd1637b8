package cniinstall

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/ambientd/ambientd/cniserver"
)

// Uninstall takes the plugin out of every configuration, deletes the files that
// an installer created, and then the binary. It works whatever mode installed
// them, and without Run. Once it is called, Run installs nothing more.
func (in *Installer) Uninstall() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.uninstalled = true
	in.unready.Store(&errUninstalled)

	err := in.removeEntries()
	for range 3 {
		if errors.Is(err, errChanged) {
			err = in.removeEntries()
		}
	}
	if err != nil {
		// The binary stays: an entry without it would fail even DEL.
		return fmt.Errorf("removing the CNI plugin from %s: %w", in.config.ConfDir, err)
	}
	removeTemporaries(in.config.ConfDir, in.config.BinDir)
	if !in.config.KeepBinary {
		if err := removeIfPresent(in.binary.target); err != nil {
			return fmt.Errorf("removing the CNI plugin's binary: %w", err)
		}
	}
	in.config.Logger.Info("uninstalled the CNI plugin")
	return nil
}

func (in *Installer) removeEntries() error {
	n, err := in.readNode()
	if err != nil {
		return err
	}
	var errs []error
	for _, f := range n.files {
		if err := in.removeEntry(n, f); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", f.name, err))
		}
	}
	return errors.Join(errs...)
}

func (in *Installer) removeEntry(n node, f file) error {
	path := filepath.Join(in.config.ConfDir, f.name)
	rest, original := f.list.without(plugin.isOurs), f.origin().Replaces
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
	case len(rest.plugins) == 1 && isConfigName(original) && !isListName(original) && stem(original) == stem(f.name):
		// If the primary CNI has written its file again, that one is newer.
		if _, back := n.file(original); !back {
			data := append(bytes.Clone(rest.plugins[0].text), '\n')
			if err := writeConfig(filepath.Join(in.config.ConfDir, original), nil, data, f.mode); err != nil {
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
	return writeConfig(filepath.Join(in.config.ConfDir, primary.name), primary.data, primary.list.with(sidecars).bytes(), primary.mode)
}
