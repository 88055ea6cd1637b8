package ambient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/ambient/status"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// uninstallLimit fits inside Kubernetes' default grace period of 30 s.
	uninstallLimit = 25 * time.Second
	// finishLimit is how long an uninstall lets requests finish, before it resets what is still open.
	finishLimit = 3 * time.Second
)

type uninstallStage = int32

const (
	notUninstalling uninstallStage = iota
	finishingConnections
	resettingConnections
)

// uninstallIfRemoved frees the node if no agent will follow this one.
func (s *Server) uninstallIfRemoved(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, uninstallLimit)
	defer cancel()
	log, h := s.args.Logger, s.Handlers
	why := s.node.removed(ctx)
	if why == "" || s.args.KeepOnUninstall {
		log.Info("agent stopping; capture and the CNI plugin stay in place")
		return nil
	}
	log.Info("agent stopping and freeing the node", "because", why)

	// The plugin goes first: left behind without an agent, it would block every new pod.
	var err error
	if s.args.Installer != nil {
		err = s.args.Installer.Uninstall()
	}
	if !h.hasStarted() {
		return errors.Join(err, errors.New(`the node's pods are not known; run "ambientd cleanup" on the node`))
	}
	h.freeAll(ctx)
	err = errors.Join(err, s.Dataplane.removeHostRules())

	var annotated, captured atomic.Int32
	h.pods.each(h.pods.all(), func(p *podRecord) {
		if last := p.last(); last.state != status.StateOutside {
			captured.Add(1)
			log.Error("the pod may still be captured; restart it", "pod", p.name(), "problem", last.fault.Message)
		} else if err := h.publisher.publish(ctx, p); err != nil {
			annotated.Add(1)
		}
	})
	if n := annotated.Load(); n > 0 {
		log.Warn(`pods are out of the mesh but still annotated, because the API refused; "ambientd cleanup" removes that`,
			"pods", n, "annotation", status.Annotation)
	}
	if n := captured.Load(); n > 0 {
		err = errors.Join(err, fmt.Errorf("pods that could not be taken out of the mesh: %d", n))
	}
	return err
}

func (h *K8sHandlers) freeAll(ctx context.Context) {
	h.pods.uninstall.Store(finishingConnections)
	pods, deadline := h.pods.all(), time.Now().Add(finishLimit)
	for time.Now().Before(deadline) {
		h.pass(ctx, pods)
		pods = slices.DeleteFunc(pods, func(p *podRecord) bool { return p.last().phase != phaseLeaving })
		if len(pods) == 0 || !pace.Sleep(ctx, firstLeaveLook) {
			break
		}
	}
	h.pods.uninstall.Store(resettingConnections)
	h.pass(ctx, h.pods.all())
}
