package cniinstall

import (
	"encoding/json"
	"slices"

	"github.com/containernetworking/cni/pkg/version"
)

// Thin Multus writes its file at every start, and embeds in it the first ".conf" or
// ".conflist" whose name does not start with "00-multus.conf". A copy of its file
// must sort before that file and yet be passed over.

const (
	thinMultusSingle = "00-multus.conf"
	thinMultusList   = "00-multus.conflist"

	// besideThinList is passed over for its prefix, and sorts before thinMultusList.
	besideThinList = "00-multus.conf-ambientd.conflist"
	// besideThinSingle is passed over for its extension: nothing with the prefix sorts before
	// thinMultusSingle. A runtime reads it as one plugin, so the entry goes into Multus's delegate.
	//
	// Its stem must be DefaultOwnedName's. A release that does not know the file takes it for
	// Multus's own and turns it into a list, which it then deletes as one of its copies.
	besideThinSingle = "00-ambientd.json"
)

func (f file) isThinMultus() bool { return f.isMultus() && !f.isThickMultus() }

// thinCopyName returns the name for a copy of thin Multus's file, or "" if it can have none.
func (c Config) thinCopyName(multus file) string {
	// An installer may have turned the file into a list, which Multus undoes at its next start.
	next := multus.name
	isList, _ := version.GreaterThanOrEqualTo(multus.list.network().CNIVersion, "1.0.0")
	if next == thinMultusList && !isList {
		next = thinMultusSingle
	}
	if besideThinList < next {
		return besideThinList
	}
	plugins := c.foreign(multus.list).plugins
	// With CNI_CONF_NAME, a release that does not know besideThinSingle would leave it in force for good.
	if len(plugins) > 1 || c.ConfName != "" {
		return ""
	}
	if primary, ok := plugins[0].embedded(); !ok || len(c.foreign(primary).plugins) == 0 {
		return ""
	}
	return besideThinSingle
}

// embedded returns the primary network that Multus's plugin holds, as a list.
func (p plugin) embedded() (conflist, bool) {
	// Multus ignores its delegates if it has a clusterNetwork.
	if p.clusterNetwork != "" || len(p.delegates) == 0 {
		return conflist{}, false
	}
	name := thinMultusList
	if _, err := parsePlugin(p.delegates[0]); err == nil {
		name = thinMultusSingle
	}
	list, err := parseConfig(name, p.delegates[0])
	// On DEL, Multus drops the plugins' own keys from a list that has no version.
	return list, err == nil && list.network().CNIVersion != ""
}

// embedding returns Multus's plugin as a file by itself, with ours at the end of its
// primary network. The list is one for which thinCopyName gives besideThinSingle.
func (c Config) embedding(multus conflist, ours plugin) []byte {
	only := multus.plugins[0]
	primary, _ := only.embedded()
	// Multus has embedded our entry if that was in the file that it chose.
	primary = c.foreign(primary).with(ours)

	keys, _ := parseObject(only.text)
	network := multus.network()
	keys["name"], keys["cniVersion"] = marshal(network.Name), marshal(network.CNIVersion)
	keys["delegates"] = marshal(slices.Concat([]json.RawMessage{primary.bytes()}, only.delegates[1:]))
	return append(marshal(entry(keys)), '\n')
}
