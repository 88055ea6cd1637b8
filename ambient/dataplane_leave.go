package ambient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns/redirect"
)

const (
	// deliveryLimit is how long a pod that has ended keeps its network for the bytes that the proxy has acknowledged.
	// The plugin waits 5 s longer.
	deliveryLimit = 20 * time.Second
	deliveryLook  = 10 * time.Millisecond
)

// leave lets a pod's new connections go plain, and keeps the proxy for the open ones.
func (d *MeshDataplane) leave(ctx context.Context, pod meshPod) error {
	pod.capture.Leaving = true
	if err := d.rules.Apply(pod.netns.NS, pod.capture); err != nil {
		return fmt.Errorf("stop capturing new connections: %w", err)
	}
	pod.netns.written = &pod.capture
	// Whatever a proxy answers, nothing new depends on it.
	_ = d.serve(ctx, pod)
	return nil
}

// free takes a running pod out of the mesh. The proxy stays until the
// rules are seen to be gone, since rules without a proxy cut a pod off.
func (d *MeshDataplane) free(ctx context.Context, pod meshPod) error {
	pod.netns.forgetRules()
	if err := d.rules.Remove(pod.netns.NS); err != nil {
		return fmt.Errorf("remove capture rules: %w", err)
	}
	left, err := d.rules.Inspect(pod.netns.NS)
	if err != nil {
		return unreadable("confirm that the capture rules are gone", err)
	}
	if left.Backend != "" || left.Istio {
		return errors.New("capture rules are still there after their removal")
	}
	return errors.Join(d.probes.remove(pod.UID), d.zds.Delete(ctx, pod.UID))
}

// release forgets a pod and leaves its rules, so that a pod that is being torn down sends no
// plaintext. It needs no retry: both tables forget the pod at once, and the sweep and
// the next snapshot bring the kernel and the proxy into line with them.
func (d *MeshDataplane) release(ctx context.Context, uid string) {
	if err := errors.Join(d.probes.remove(uid), d.zds.Delete(ctx, uid)); err != nil {
		d.args.Logger.Warn("releasing a pod is incomplete", "uid", uid, "error", err)
	}
}

// isDelivering reports whether the proxy has bytes in a netns that it has acknowledged and not passed on.
func (d *MeshDataplane) isDelivering(ns *podNetns) bool {
	carried, _ := redirect.Carrying(ns.NS)
	if len(carried) > 0 && !carried.Undelivered() {
		time.Sleep(deliveryLook)
		carried, _ = redirect.Carrying(ns.NS)
	}
	return carried.Undelivered()
}

// awaitDelivery reports false if the proxy is still delivering after deliveryLimit.
func (d *MeshDataplane) awaitDelivery(ctx context.Context, ns *podNetns) bool {
	ctx, cancel := context.WithTimeout(ctx, deliveryLimit)
	defer cancel()
	for try := 0; d.isDelivering(ns); try++ {
		if !pace.Sleep(ctx, pace.Backoff{First: deliveryLook, Max: 10 * deliveryLook}.Nth(try)) {
			return false
		}
	}
	return true
}
