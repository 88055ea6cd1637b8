package cniinstall

import (
	"bytes"
	"path"
	"slices"
	"strings"
)

// Multus and a chained Cilium are wrappers: each builds its own file from the
// first other one in the directory. An owned copy would become that file, and
// would also hide the wrapper's from the runtime.

const (
	multusShim = "multus-shim"
	// besideThickMultus sorts before the Multus daemon's file, and has a prefix that the daemon passes over.
	besideThickMultus = "00-multus-ambientd.conflist"
)

// backupSuffix marks a file that an exclusive Cilium has hidden from the runtime.
// Cilium itself still builds on it.
const backupSuffix = ".cilium_bak"

func (f file) isBackup() bool { return strings.HasSuffix(f.name, backupSuffix) }

func (f file) isMultus() bool {
	return f.broken == nil && strings.HasPrefix(f.list.plugins[0].kind, "multus")
}

// isChainedCilium goes by the name too. GKE's netd also puts Cilium behind another
// plugin, but writes its file from a template.
func (f file) isChainedCilium() bool {
	return slices.IndexFunc(f.list.plugins, plugin.isCilium) > 0 && strings.Contains(f.name, "cilium")
}

func (f file) isThickMultus() bool { return f.isMultus() && f.list.plugins[0].kind == multusShim }

// ownedName returns the name for the owned copy.
func (n node) ownedName(c Config) string {
	if c.OwnedName == DefaultOwnedName && (n.shimBinary || slices.ContainsFunc(n.files, file.isThickMultus)) {
		return besideThickMultus
	}
	return c.OwnedName
}

// mayCopy reports whether no wrapper would build on a copy of primary that has this name.
func (n node) mayCopy(primary file, name string) bool {
	if primary.isThickMultus() {
		return name == besideThickMultus
	}
	if primary.isThinMultus() {
		return name == besideThinList || name == besideThinSingle
	}
	// Thin Multus's file is missing while it starts, which is when it chooses. A copy
	// is then the lesser harm for a single plugin, whose file chaining would rename.
	_, chained := primary.list.find(plugin.isOurs)
	multusMayStart := (n.thinStarting || n.thinBinary && chained) && isListName(primary.name)
	return !primary.isChainedCilium() && !multusMayStart
}

// superseded returns the files in which a chained entry does harm once p is carried out.
func superseded(p plan, networks []file) (unchain []file) {
	besideThin := p.mode == Owned && networks[0].isThinMultus()
	master := slices.IndexFunc(networks, func(f file) bool { return !f.isMultus() })
	for i, f := range networks {
		switch {
		case f.name == p.target:
		case f.isMultus():
			// Multus must be able to delete its own file, so that gets its name back.
			if p.mode == Owned || f.isThickMultus() && f.delegate() == p.target {
				unchain = append(unchain, f)
			}
		case besideThin && i == master && f.origin().Replaces == "":
			// Multus would embed the entry at each start. It may watch the file, which must therefore keep its name.
			unchain = append(unchain, f)
		}
	}
	return unchain
}

// delegate returns the list, in the same directory, that a Multus daemon reads
// at each ADD, or "". A chained entry belongs there and not in Multus's own file, which
// the daemon must be able to delete when it stops.
func (f file) delegate() string {
	if !f.isMultus() {
		return ""
	}
	dir, name := path.Split(f.list.plugins[0].clusterNetwork)
	if !strings.HasSuffix(dir, "/etc/cni/net.d/") || !isListName(name) {
		return ""
	}
	return name
}

// pathEnd is how the path of a file ends in JSON, wherever its writer has mounted the directory.
func pathEnd(name string) []byte { return []byte("/" + name + `"`) }

// holding returns the name of a file that has the text in it, or "".
func (n node) holding(text []byte) string {
	for _, f := range n.files {
		if bytes.Contains(f.data, text) {
			return f.name
		}
	}
	return ""
}

// originals maps the name of each owned copy to that of the file it follows.
func (n node) originals(c Config) map[string]string {
	originals := map[string]string{}
	for _, f := range n.files {
		if n.created(f) && f.origin().CopyOf != "" {
			originals[f.name] = f.origin().CopyOf
		}
	}
	// A wrapper may still name a copy that has been deleted.
	_, exists := n.file(c.OwnedName)
	if i := slices.IndexFunc(n.files, n.isPrimary); !exists && i >= 0 {
		originals[c.OwnedName] = n.files[i].name
	}
	return originals
}
