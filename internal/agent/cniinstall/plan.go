package cniinstall

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
)

const (
	istioPlugin    = "istio-cni"
	istioOwnedName = "02-istio-cni.conflist"
)

// file is one file of the configuration directory.
type file struct {
	name string
	data []byte
	mode fs.FileMode
	list conflist
	// broken is why a runtime cannot use the file, or nil.
	broken error
	// fresh means that someone may still be writing it.
	fresh bool
}

func (f file) origin() origin {
	list := f.list
	if f.name == besideThinSingle && f.isMultus() {
		list, _ = list.plugins[0].embedded()
	}
	ours, _ := list.find(plugin.isOurs)
	return ours.origin
}

// node is what the planner knows of the machine.
type node struct {
	// files are sorted by name, which is the order in which a runtime tries them.
	files       []file
	istioBinary bool
	// These are about thick and thin Multus, which copy their binaries at each start and never remove them.
	shimBinary, thinBinary, thinStarting bool
	// wrote is a file that this process made. It stays ours even if someone
	// strips the entry that says so.
	wrote string
}

func (n node) file(name string) (file, bool) {
	if i := slices.IndexFunc(n.files, func(f file) bool { return f.name == name }); i >= 0 {
		return n.files[i], true
	}
	return file{}, false
}

func (n node) created(f file) bool {
	name := strings.TrimSuffix(f.name, backupSuffix)
	return slices.Contains([]string{DefaultOwnedName, besideThickMultus, besideThinList, besideThinSingle, n.wrote, f.origin().Created}, name)
}

func (n node) isPrimary(f file) bool {
	return f.broken == nil && !f.isMultus() && !f.isBackup() && !n.created(f)
}

// orphans returns the owned copies whose original is gone. There are none if
// the runtime would then turn to another network, which lacks our entry.
func (n node) orphans() (names []string) {
	if slices.ContainsFunc(n.files, n.isPrimary) {
		return nil
	}
	for _, f := range n.files {
		original, listed := n.file(f.origin().CopyOf)
		gone := !listed || errors.Is(original.broken, fs.ErrNotExist)
		if n.created(f) && f.origin().CopyOf != "" && gone {
			names = append(names, f.name)
		}
	}
	return names
}

// plan is the state that the configuration directory should have.
type plan struct {
	mode Mode
	// target is the file that should hold data.
	target string
	data   []byte
	// perm is the mode for a target that stands in for another's file, or 0.
	perm fs.FileMode
	// remove is applied after the target is in place.
	remove []string
	// unchain are other CNIs' files that lose our entry, if they have it, after that.
	unchain []file
	// bypassed is set if the runtime will not use the target.
	bypassed error
	// skipped are the broken files that were passed over.
	skipped []error
}

// planInstall decides what to write. An error means that nothing should change.
func planInstall(c Config, e entry, n node) (plan, error) {
	var p plan
	var err error
	if c.Mode == Standalone {
		p, err = planStandalone(c, e, n)
	} else {
		p, err = planChain(c, e, n)
	}
	for _, f := range n.files {
		if n.created(f) && f.name != p.target {
			p.remove = append(p.remove, f.name)
		}
	}
	return p, err
}

func planStandalone(c Config, e entry, n node) (plan, error) {
	if f, ok := n.file(c.ConfName); ok && !n.created(f) && (f.broken != nil || len(c.foreign(f.list).plugins) > 0) {
		return plan{}, fmt.Errorf("refusing to overwrite %s, which ambientd did not create; set CNI_CONF_NAME to another name", f.name)
	}
	return plan{mode: Standalone, target: c.ConfName, data: e.alone(c.ConfName)}, nil
}

func planChain(c Config, e entry, n node) (plan, error) {
	defaultName := c.OwnedName == DefaultOwnedName
	c.OwnedName = n.ownedName(c)
	networks, istioCopy, skipped, err := usableNetworks(c, n)
	if err != nil {
		return plan{}, err
	}
	first := networks[0]
	primary, err := choosePrimary(c, n, networks)
	if err != nil {
		return plan{}, err
	}
	if defaultName && primary.isThinMultus() {
		c.OwnedName = cmp.Or(c.thinCopyName(primary), c.OwnedName)
	}

	if f, taken := n.file(c.OwnedName); c.Mode == Owned && taken && !n.created(f) && f.name != istioCopy {
		return plan{}, fmt.Errorf("refusing to overwrite %s, which ambientd did not create; "+
			"set ISTIO_OWNED_CNI_CONFIG_FILENAME to another name", f.name)
	}

	// A copy that sorts first takes the place of the runtime's own choice, so it
	// must be a copy of that choice.
	var p plan
	if c.Mode == Owned && primary.name == first.name && c.OwnedName < first.name && n.mayCopy(primary, c.OwnedName) {
		p = planOwned(c, e, n, primary)
	} else {
		p, err = planChained(c, e, n, primary)
	}
	if err != nil {
		return plan{}, err
	}

	p.unchain = superseded(p, networks)
	if istioCopy != "" && istioCopy < p.target {
		p.remove = append(p.remove, istioCopy)
	}
	if primary.name != first.name && !first.isMultus() {
		p.bypassed = fmt.Errorf("the runtime uses %s, which sorts before %s, so new pods skip the plugin; "+
			"unset CNI_CONF_NAME or remove that file", first.name, primary.name)
	}
	p.skipped = skipped
	return p, nil
}

// usableNetworks returns the files of other CNIs that a runtime could use, and
// the name of istio-cni's owned copy if that is being replaced.
func usableNetworks(c Config, n node) (networks []file, istioCopy string, skipped []error, err error) {
	followed := map[string]bool{}
	for _, f := range n.files {
		followed[f.origin().CopyOf] = true
	}
	for _, f := range n.files {
		switch {
		case n.created(f), f.isBackup():
		case f.broken == nil && len(c.foreign(f.list).plugins) == 0:
		case f.broken == nil:
			networks = append(networks, f)
		case len(networks) > 0:
		case f.fresh || followed[f.name]:
			// Moving on to the next file would put pods on another network.
			return nil, "", nil, fmt.Errorf("cannot use %s: %w", f.name, f.broken)
		default:
			skipped = append(skipped, fmt.Errorf("cannot use %s: %w", f.name, f.broken))
		}
	}
	if len(networks) == 0 {
		return nil, "", nil, errors.Join(append(skipped, fmt.Errorf("waiting for the primary CNI's configuration in %s", c.ConfDir))...)
	}
	if f := networks[0]; len(networks) > 1 && (f.name == istioOwnedName || f.name == c.OwnedName) {
		if _, replaced := f.list.find(c.replaces); replaced {
			return networks[1:], f.name, skipped, nil
		}
	}
	return networks, "", skipped, nil
}

func choosePrimary(c Config, n node, networks []file) (file, error) {
	name, namer := c.ConfName, "CNI_CONF_NAME"
	if name == "" && (c.Mode != Owned || c.OwnedName != besideThickMultus) {
		name, namer = networks[0].delegate(), networks[0].name
	}
	if name == "" {
		return networks[0], nil
	}
	// A single-plugin file changes its extension when it becomes a list.
	for _, f := range networks {
		if stem(f.name) == stem(name) {
			return f, nil
		}
	}
	if f, ok := n.file(name); ok && f.broken != nil {
		return file{}, fmt.Errorf("cannot use %s: %w", f.name, f.broken)
	}
	return file{}, fmt.Errorf("waiting for %s, which %s names, in %s", name, namer, c.ConfDir)
}

func stem(name string) string { return strings.TrimSuffix(name, filepath.Ext(name)) }

func planOwned(c Config, e entry, n node, primary file) plan {
	list, ours := c.foreign(primary.list), e.inChain(origin{Created: c.OwnedName, CopyOf: primary.name})
	if c.OwnedName == besideThinSingle {
		return plan{mode: Owned, target: c.OwnedName, data: c.embedding(list, ours)}
	}
	// An istio-cni that starts after us edits the first file, which is ours. It
	// deletes its binary when it leaves, and the entry must not outlive that.
	if _, has := list.find(plugin.isIstio); !has && n.istioBinary {
		current, _ := n.file(c.OwnedName)
		if sidecars, ok := c.foreign(current.list).find(plugin.isIstio); ok {
			list = list.with(sidecars)
		}
	}
	return plan{mode: Owned, target: c.OwnedName, data: list.with(ours).bytes()}
}

func planChained(c Config, e entry, n node, primary file) (plan, error) {
	p := plan{mode: Chained, target: primary.name, perm: primary.mode}
	o := origin{Replaces: primary.origin().Replaces}
	if !isListName(primary.name) {
		p.target, p.remove, o.Replaces = stem(primary.name)+".conflist", []string{primary.name}, primary.name
		if f, taken := n.file(p.target); taken && f.origin().Replaces != primary.name {
			return plan{}, fmt.Errorf("cannot turn %s into a list, since %s exists; remove the one that is stale", primary.name, p.target)
		}
		if namer := n.holding(pathEnd(primary.name)); namer != "" {
			return plan{}, fmt.Errorf("cannot turn %s into a list, since %s names it", primary.name, namer)
		}
	}
	ours, others := e.inChain(o), c.foreign(primary.list)
	// An entry that is right stays where it is, even if another follows it.
	if at := slices.IndexFunc(primary.list.plugins, plugin.isOurs); at > 0 &&
		len(others.plugins) == len(primary.list.plugins)-1 && sameJSON(primary.list.plugins[at].text, ours.text) {
		p.data = primary.data
	} else {
		p.data = others.with(ours).bytes()
	}
	return p, nil
}

// replaces reports whether p is an istio-cni entry that ours takes the place of.
func (c Config) replaces(p plugin) bool {
	return p.isIstio() && (c.IstioEntry == IstioRemove || c.IstioEntry == IstioAuto && p.istioAmbient)
}

// foreign returns the plugins that stay in the chain beside ours.
func (c Config) foreign(l conflist) conflist {
	return l.without(func(p plugin) bool { return p.isOurs() || c.replaces(p) })
}
