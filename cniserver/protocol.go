package cniserver

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"path/filepath"
)

// DefaultSocket is where the plugin looks for the agent.
const DefaultSocket = "/var/run/ambientd/cni.sock"

// maxMessage has room for a GC call that lists several thousand sandboxes.
const maxMessage = 1 << 20

const (
	commandAdd    = "ADD"
	commandDel    = "DEL"
	commandCheck  = "CHECK"
	commandGC     = "GC"
	commandStatus = "STATUS"
	// commandLog carries only logs, from a call that the plugin settled alone.
	commandLog = "LOG"
)

// Sandbox is the subject of an ADD, DEL or CHECK.
type Sandbox struct {
	// ContainerID tells the sandboxes of one pod apart.
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
	// Network is the name of the CNI configuration.
	Network string `json:"network"`
	// Netns is the path of the network namespace on the host. A DEL may lack it.
	Netns        string `json:"netns,omitempty"`
	PodName      string `json:"podName"`
	PodNamespace string `json:"podNamespace"`
	// PodUID is empty if the runtime does not pass it.
	PodUID string `json:"podUID,omitempty"`
	// IPs are the addresses that earlier plugins gave the pod.
	IPs []netip.Addr `json:"ips,omitempty"`
}

// Attachment names a sandbox that the runtime still has.
type Attachment struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
}

type request struct {
	Command string       `json:"command"`
	Sandbox Sandbox      `json:"sandbox,omitzero"`
	Network string       `json:"network,omitempty"`
	Valid   []Attachment `json:"valid,omitempty"`
	// TimeoutMillis is how much longer the plugin will wait.
	TimeoutMillis int64 `json:"timeoutMillis,omitempty"`
	// Logs are the plugin's records so far, as slog's JSON handler writes them.
	Logs []json.RawMessage `json:"logs,omitempty"`
}

type response struct {
	// OK is stated, so that no empty or foreign reply reads as success.
	OK bool `json:"ok"`
	// Code is a CNI error code.
	Code    uint   `json:"code,omitempty"`
	Message string `json:"message,omitempty"`
}

func decodeMessage[M request | response](r io.Reader) (M, error) {
	var m M
	limited := &io.LimitedReader{R: r, N: maxMessage}
	err := json.NewDecoder(limited).Decode(&m)
	if err != nil && limited.N == 0 {
		err = fmt.Errorf("the message is longer than %d bytes", maxMessage)
	}
	return m, err
}

func (r *request) validate() error {
	switch r.Command {
	case commandGC, commandStatus, commandLog:
		return nil
	case commandAdd, commandCheck, commandDel:
	default:
		return fmt.Errorf("unknown command %.32q", r.Command)
	}
	s := r.Sandbox
	switch {
	case s.PodName == "" || s.PodNamespace == "" || s.ContainerID == "":
		return errors.New("the call must name a pod, its namespace and its container")
	case s.Netns == "" && r.Command == commandDel:
	case !filepath.IsAbs(s.Netns) || filepath.Clean(s.Netns) != s.Netns:
		// The agent opens the path below its mount of the host's files.
		return fmt.Errorf("the network namespace %.256q is not a clean absolute path", s.Netns)
	}
	for _, ip := range s.IPs {
		if !ip.IsValid() {
			return errors.New("one of the pod's addresses is empty")
		}
	}
	return nil
}
