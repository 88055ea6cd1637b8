package cniinstall

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/containernetworking/cni/pkg/utils"

	"github.com/ambientd/ambientd/cniserver"
)

const (
	jsonSpace     = " \t\r\n"
	byteOrderMark = "\xef\xbb\xbf"
)

// conflist is a CNI configuration list, cut at the items of its "plugins" array.
// Everything is kept as text, so other people's keys, numbers and layout come
// back byte for byte.
type conflist struct {
	head    []byte // up to and including the "["
	plugins []plugin
	tail    []byte // from the end of the last plugin
}

type plugin struct {
	// beforeComma and indent are the white space on either side of the comma
	// that comes before this plugin.
	beforeComma, indent []byte
	text                []byte

	kind         string
	istioAmbient bool
	// clusterNetwork is where Multus finds the primary CNI. Without one, that is the first of its delegates.
	clusterNetwork string
	delegates      []json.RawMessage
	origin         origin
}

func isListName(name string) bool { return filepath.Ext(name) == ".conflist" }

// isConfigName reports whether runtimes read a file of this name.
func isConfigName(name string) bool {
	return slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(name))
}

// parseConfig reads a file as a runtime would: a list if its name says so, and
// otherwise one plugin, which is returned as a list of one.
func parseConfig(name string, data []byte) (conflist, error) {
	top, err := parseObject(data)
	if err != nil {
		return conflist{}, err
	}
	var network string
	if json.Unmarshal(top["name"], &network) != nil || network == "" {
		return conflist{}, errors.New(`it has no network "name"`)
	}
	if utils.ValidateNetworkName(network) != nil {
		return conflist{}, fmt.Errorf("its network name %.64q has characters that plugins refuse", network)
	}
	if isListName(name) {
		return parseList(data)
	}
	if top["plugins"] != nil && top["type"] == nil {
		return conflist{}, errors.New("it holds a list of plugins, so its name must end in .conflist")
	}
	only, err := parsePlugin(bytes.Trim(data, jsonSpace))
	if err != nil {
		return conflist{}, err
	}
	return listOf(top["name"], top["cniVersion"], only), nil
}

// listOf keeps the network's name, by which IPAM plugins find their leases.
func listOf(name, version json.RawMessage, only plugin) conflist {
	head := []byte("{\n")
	if version != nil {
		head = fmt.Appendf(head, "  \"cniVersion\": %s,\n", version)
	}
	head = fmt.Appendf(head, "  \"name\": %s,\n  \"plugins\": [", name)
	only.indent = []byte("\n    ")
	return conflist{head: head, plugins: []plugin{only}, tail: []byte("\n  ]\n}\n")}
}

// parseObject says on which line a syntax error is.
func parseObject(data []byte) (map[string]json.RawMessage, error) {
	switch {
	case len(bytes.Trim(data, jsonSpace)) == 0:
		return nil, errors.New("it is empty")
	case bytes.HasPrefix(data, []byte(byteOrderMark)):
		return nil, errors.New("it starts with a byte-order mark, which runtimes refuse; save it as plain UTF-8")
	case bytes.IndexByte(data[:min(len(data), 4)], 0) >= 0:
		return nil, errors.New("it is not UTF-8 text, which runtimes require")
	}
	var object map[string]json.RawMessage
	err := json.Unmarshal(data, &object)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(data[:max(0, syntax.Offset-1)], []byte("\n")), err)
	}
	if err != nil || object == nil {
		return nil, errors.New("it is not a JSON object")
	}
	return object, nil
}

// parseList takes a well-formed JSON object.
func parseList(data []byte) (conflist, error) {
	// As for a runtime, the last of several "plugins" keys counts.
	var array json.RawMessage
	var start int
	object := json.NewDecoder(bytes.NewReader(data))
	if _, err := object.Token(); err != nil {
		return conflist{}, err
	}
	for object.More() {
		key, err := object.Token()
		if err != nil {
			return conflist{}, err
		}
		var value json.RawMessage
		if err := object.Decode(&value); err != nil {
			return conflist{}, err
		}
		if key == "plugins" {
			array, start = value, int(object.InputOffset())-len(value)
		}
	}
	var items []json.RawMessage
	if json.Unmarshal(array, &items) != nil || len(items) == 0 {
		return conflist{}, errors.New(`it has no "plugins" list with a plugin in it`)
	}

	list := conflist{head: data[:start+1], tail: data[start+1:]}
	for i, text := range items {
		p, err := parsePlugin(text)
		if err != nil {
			return conflist{}, fmt.Errorf("plugin %d: %w", i+1, err)
		}
		gap := list.tail[:bytes.IndexByte(list.tail, '{')]
		p.indent = gap
		if before, after, found := bytes.Cut(gap, []byte(",")); found {
			p.beforeComma, p.indent = before, after
		}
		list.plugins = append(list.plugins, p)
		list.tail = list.tail[len(gap)+len(text):]
	}
	return list, nil
}

func parsePlugin(text []byte) (plugin, error) {
	var typed struct {
		Type string `json:"type"`
	}
	if json.Unmarshal(text, &typed) != nil || typed.Type == "" {
		return plugin{}, errors.New(`it has no "type"`)
	}
	// Other plugins may give these keys any meaning, so errors do not count.
	var extra struct {
		Ambient        bool              `json:"ambient_enabled"`
		ClusterNetwork string            `json:"clusterNetwork"`
		Delegates      []json.RawMessage `json:"delegates"`
		Origin         origin            `json:"installer"`
	}
	_ = json.Unmarshal(text, &extra)
	return plugin{
		text: text, kind: typed.Type, istioAmbient: extra.Ambient,
		clusterNetwork: extra.ClusterNetwork, delegates: extra.Delegates, origin: extra.Origin,
	}, nil
}

func (p plugin) isOurs() bool   { return p.kind == cniserver.PluginType }
func (p plugin) isIstio() bool  { return p.kind == istioPlugin }
func (p plugin) isCilium() bool { return p.kind == "cilium-cni" }

func (l conflist) bytes() []byte {
	out := slices.Clone(l.head)
	for i, p := range l.plugins {
		if i > 0 {
			out = append(append(out, p.beforeComma...), ',')
		}
		out = append(append(out, p.indent...), p.text...)
	}
	return append(out, l.tail...)
}

// network holds the keys that a list gives to each of its plugins.
type network struct {
	Name       string `json:"name"`
	CNIVersion string `json:"cniVersion"`
}

// network leaves a key empty if it is missing or no string.
func (l conflist) network() (n network) {
	_ = json.Unmarshal(l.bytes(), &n)
	return n
}

func (l conflist) find(match func(plugin) bool) (plugin, bool) {
	if i := slices.IndexFunc(l.plugins, match); i >= 0 {
		return l.plugins[i], true
	}
	return plugin{}, false
}

func (l conflist) without(match func(plugin) bool) conflist {
	l.plugins = slices.DeleteFunc(slices.Clone(l.plugins), match)
	return l
}

// with appends p, indented like the plugin before it.
func (l conflist) with(p plugin) conflist {
	p.beforeComma, p.indent = nil, l.plugins[len(l.plugins)-1].indent
	var text bytes.Buffer
	if i := bytes.LastIndexByte(p.indent, '\n'); i >= 0 && json.Indent(&text, p.text, string(p.indent[i+1:]), "  ") == nil {
		p.text = text.Bytes()
		if bytes.Contains(p.indent, []byte("\r\n")) {
			p.text = bytes.ReplaceAll(p.text, []byte("\n"), []byte("\r\n"))
		}
	}
	l.plugins = append(slices.Clone(l.plugins), p)
	return l
}

// sameJSON ignores layout and key order. Other installers reformat a file when
// they edit it, and rewriting it for that would start a fight.
func sameJSON(a, b []byte) bool {
	decode := func(data []byte) (value any, ok bool) {
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.UseNumber()
		ok = json.Valid(data) && decoder.Decode(&value) == nil
		return value, ok
	}
	x, okX := decode(a)
	y, okY := decode(b)
	return okX && okY && reflect.DeepEqual(x, y)
}
