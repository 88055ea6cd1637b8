package cniinstall

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/ambientd/ambientd/cniserver"
)

// origin is the "installer" key of the plugin's entry. It records which files
// the installer made, so that a later process, of any release, removes those
// and no others.
type origin struct {
	// Created is the name of the file that holds the entry, if the installer
	// made that file. A copy under another name is therefore someone else's.
	Created string `json:"created,omitempty"`
	// CopyOf is the primary CNI's file that an owned file follows.
	CopyOf string `json:"copy_of,omitempty"`
	// Replaces is the single-plugin file that was turned into this list.
	Replaces string `json:"replaces,omitempty"`
}

// entry holds the keys of the plugin's entry.
type entry map[string]json.RawMessage

// newEntry lays the user's keys over the agent's.
func newEntry(config cniserver.PluginConfig, overlay string) (entry, error) {
	e := entry{}
	overlay = strings.TrimPrefix(overlay, byteOrderMark)
	if strings.TrimSpace(overlay) != "" {
		// The agent's exclusions are what lets the mesh start, so they stay.
		required := config.ExcludeNamespaces
		config.ExcludeNamespaces = nil
		var err error
		if e, err = parseObject([]byte(overlay)); err == nil {
			err = json.Unmarshal([]byte(overlay), &config)
		}
		if err != nil {
			return nil, fmt.Errorf("CNI_NETWORK_CONFIG: %w", err)
		}
		if e["plugins"] != nil {
			return nil, fmt.Errorf("CNI_NETWORK_CONFIG must hold the keys of the %s entry, and not a list of plugins", cniserver.PluginType)
		}
		config.ExcludeNamespaces = slices.Concat(required, config.ExcludeNamespaces)
	}
	config.ExcludeNamespaces = slices.Compact(slices.Sorted(slices.Values(config.ExcludeNamespaces)))
	if err := config.Validate(); err != nil {
		return nil, fmt.Errorf("the plugin's configuration: %w", err)
	}
	if err := json.Unmarshal(marshal(config), &e); err != nil {
		return nil, err
	}
	e["type"] = marshal(cniserver.PluginType)
	delete(e, "installer")
	return e, nil
}

// unreadKeys returns the keys that mean nothing to the plugin. They are no
// error, since settings written for istio-cni have some.
func (e entry) unreadKeys() []string {
	read := []string{"type", "name", "cniVersion"}
	for field := range reflect.TypeFor[cniserver.PluginConfig]().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		read = append(read, key)
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(e)), func(key string) bool { return slices.Contains(read, key) })
}

// inChain returns the entry as an item of a list, which supplies the network's
// name and version.
func (e entry) inChain(o origin) plugin {
	e = maps.Clone(e)
	delete(e, "name")
	delete(e, "cniVersion")
	return e.plugin(o)
}

// alone returns a whole file that holds only the entry.
func (e entry) alone(name string) []byte {
	whole := entry{"name": marshal(cniserver.PluginType), "cniVersion": marshal("0.3.1")}
	maps.Copy(whole, e)
	if isListName(name) {
		return listOf(whole["name"], whole["cniVersion"], e.inChain(origin{Created: name})).bytes()
	}
	return append(whole.plugin(origin{Created: name}).text, '\n')
}

func (e entry) plugin(o origin) plugin {
	if o != (origin{}) {
		e["installer"] = marshal(o)
	}
	return plugin{text: marshal(e), kind: cniserver.PluginType, origin: o}
}

// marshal takes only types that always encode.
func marshal[T string | origin | entry | []json.RawMessage | cniserver.PluginConfig](value T) []byte {
	data, _ := json.Marshal(value)
	return data
}
