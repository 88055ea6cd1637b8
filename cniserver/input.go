package cniserver

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
)

// input is what the runtime gave the plugin.
type input struct {
	config  PluginConfig
	sandbox Sandbox
	// result is what a successful ADD prints.
	result      []byte
	valid       []Attachment
	validListed bool
}

// parseInput returns as much as it could read, even with an error.
func parseInput(args *skel.CmdArgs) (input, error) {
	var conf struct {
		PluginConfig
		CNIVersion string                     `json:"cniVersion"`
		Name       string                     `json:"name"`
		PrevResult map[string]json.RawMessage `json:"prevResult"`
		Valid      json.RawMessage            `json:"cni.dev/valid-attachments"`
		// The first edition of specification 1.1.0 gave the list this name.
		OldValid json.RawMessage `json:"cni.dev/attachments"`
	}
	var in input
	err := json.Unmarshal(args.StdinData, &conf)
	if err == nil {
		err = conf.Validate()
	}
	if err != nil {
		return in, types.NewError(types.ErrInvalidNetworkConfig, "bad configuration of "+PluginType, err.Error())
	}
	in.config = conf.withDefaults()

	in.sandbox = Sandbox{ContainerID: args.ContainerID, IfName: args.IfName, Network: conf.Name}
	if args.Netns != "" {
		in.sandbox.Netns = filepath.Clean(args.Netns)
	}
	// Other keys are meant for other plugins, so they are no error here.
	for pair := range strings.SplitSeq(args.Args, ";") {
		switch key, value, _ := strings.Cut(pair, "="); key {
		case "K8S_POD_NAME":
			in.sandbox.PodName = value
		case "K8S_POD_NAMESPACE":
			in.sandbox.PodNamespace = value
		case "K8S_POD_UID":
			in.sandbox.PodUID = value
		}
	}

	in.result, in.sandbox.IPs, err = passResult(cmp.Or(conf.CNIVersion, "0.1.0"), conf.PrevResult)
	if err != nil {
		return in, types.NewError(types.ErrDecodingFailure, "cannot read the previous plugin's result", err.Error())
	}

	if conf.Valid == nil {
		conf.Valid = conf.OldValid
	}
	in.validListed = conf.Valid != nil
	if in.validListed {
		if err := json.Unmarshal(conf.Valid, &in.valid); err != nil {
			return in, types.NewError(types.ErrDecodingFailure, "cannot read the valid attachments", err.Error())
		}
	}
	return in, nil
}

// passResult returns the previous plugin's result in the given version, and the
// pod's addresses in it. A result that has that version already is passed on
// with every key, known or not.
func passResult(version string, previous map[string]json.RawMessage) (out []byte, ips []netip.Addr, err error) {
	// The CNI library's converters dereference null list items.
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("malformed result: %v", r)
		}
	}()
	if previous == nil {
		previous = map[string]json.RawMessage{}
	}
	if stated := string(previous["cniVersion"]); stated == "" || stated == `""` {
		if previous["cniVersion"], err = json.Marshal(version); err != nil {
			return nil, nil, err
		}
	}
	if out, err = json.Marshal(previous); err != nil {
		return nil, nil, err
	}
	result, err := create.CreateFromBytes(out)
	if err != nil {
		return nil, nil, err
	}
	current, err := types100.NewResultFromResult(result)
	if err != nil {
		return nil, nil, err
	}
	if result.Version() != version {
		if result, err = result.GetAsVersion(version); err != nil {
			return nil, nil, err
		}
		if out, err = json.Marshal(result); err != nil {
			return nil, nil, err
		}
	}
	return out, podAddresses(current), nil
}

func podAddresses(result *types100.Result) []netip.Addr {
	var ips []netip.Addr
	for _, config := range result.IPs {
		ip, ok := netip.AddrFromSlice(config.Address.IP)
		ip = ip.Unmap()
		if ok && !ip.IsLoopback() && !slices.Contains(ips, ip) {
			ips = append(ips, ip)
		}
	}
	return ips
}
