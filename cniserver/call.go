package cniserver

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ambientd/ambientd/internal/sys/nodesock"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	minRedial = 5 * time.Millisecond
	maxRedial = 100 * time.Millisecond
	// logTimeout is all that delivering logs may add to a call.
	logTimeout = 100 * time.Millisecond
)

// agent is the plugin's end of the socket, for the length of one CNI call.
type agent struct {
	socket string
	log    *slog.Logger
	unsent records
}

func newAgent(config PluginConfig) *agent {
	a := &agent{socket: config.AgentSocket}
	// A bad level is reported by Validate, and reads as info here.
	level, _ := config.level()
	a.log = slog.New(slog.NewJSONHandler(&a.unsent, &slog.HandlerOptions{Level: level}))
	return a
}

// ask makes one attempt. An error means that there was no answer.
func (a *agent) ask(req request, deadline time.Time) (response, error) {
	conn, err := nodesock.Dial("unix", a.socket)
	if err != nil {
		return response{}, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(deadline); err != nil {
		return response{}, err
	}
	req.TimeoutMillis = max(1, time.Until(deadline).Milliseconds())
	req.Logs = a.unsent
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return response{}, err
	}
	a.unsent = nil
	if req.Command == commandLog {
		return response{OK: true}, nil
	}
	return decodeMessage[response](conn)
}

// askOnce returns the agent's verdict, or why there is none.
func (a *agent) askOnce(req request, timeout time.Duration) error {
	resp, err := a.ask(req, time.Now().Add(timeout))
	if err != nil {
		return fmt.Errorf("no answer from the node agent: %w", err)
	}
	return resp.verdict()
}

// insist asks until there is an answer, which carries a call across a restart
// of the agent. It gives up without an error once no agent will come.
func (a *agent) insist(req request, timeout time.Duration) error {
	deadline := time.Now().Add(timeout)
	redial := pace.Backoff{First: minRedial, Max: maxRedial}
	for {
		resp, err := a.ask(req, deadline)
		if err == nil {
			return resp.verdict()
		}
		if uninstalled() {
			return nil
		}
		if redial.IsReset() {
			a.log.Info("waiting for the node agent", "error", err)
		}
		pause := redial.Next()
		if time.Until(deadline) <= pause {
			return types.NewError(types.ErrTryAgainLater,
				fmt.Sprintf("no answer from the ambientd agent within %v; check its pod on this node, "+
					"or run `ambientd cleanup` here if it was uninstalled", timeout), err.Error())
		}
		time.Sleep(pause)
	}
}

func uninstalled() bool {
	self, err := os.Executable()
	if err == nil {
		_, err = os.Stat(self + UninstalledSuffix)
	}
	return err == nil
}

// flush delivers the records that no request has carried.
func (a *agent) flush() {
	if len(a.unsent) > 0 && a.askOnce(request{Command: commandLog}, logTimeout) != nil {
		a.unsent.spool(a.socket)
	}
}

func (r response) verdict() error {
	if r.OK {
		return nil
	}
	return types.NewError(cmp.Or(r.Code, types.ErrInternal), cmp.Or(r.Message, "the node agent gave no reason"), "")
}
