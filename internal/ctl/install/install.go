// Package install decides what to install in a cluster. Package helm does it.
package install

import (
	"context"
	"time"
)

// Action is what to do with a release.
type Action string

// The actions.
const (
	Install   Action = "install"
	Upgrade   Action = "upgrade"
	Uninstall Action = "uninstall"
)

// Request is one change of a Helm release of the embedded chart.
type Request struct {
	Action                  Action
	Kubeconfig, KubeContext string
	Namespace, Release      string
	// Defaults, then Files, Set and SetString give the values. Later ones win.
	Defaults, Files, Set, SetString []string
	// ResetValues makes an upgrade forget the values of the installed release.
	ResetValues           bool
	DryRun, Wait, NoHooks bool
	Timeout               time.Duration
	// Prepare, if set, is called before an install, once a dry run has shown that Helm will not refuse it.
	Prepare func()
	// AwaitRollout is called once an install or upgrade with Wait has written its objects. Its error fails the change.
	AwaitRollout func() error
}

// Result is the release after a change, or as a dry run would leave it.
type Result struct {
	Release   string `json:"release"`
	Namespace string `json:"namespace"`
	// Number counts the release's changes, and is what "helm rollback" takes.
	Number   int    `json:"number"`
	Status   string `json:"status"`
	Notes    string `json:"notes,omitempty"`
	Manifest string `json:"manifest"`
}

// Runner carries out a request. The program passes it in, because Helm takes
// minutes to compile and no test should have to link it.
type Runner func(context.Context, Request) (Result, error)
