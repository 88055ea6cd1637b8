package ambient

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/ambient/status"
)

// uninstallLimit fits inside Kubernetes' default grace period of 30 s.
const uninstallLimit = 25 * time.Second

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
	h.pods.uninstalling.Store(true)
	h.pass(ctx, h.pods.all())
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
