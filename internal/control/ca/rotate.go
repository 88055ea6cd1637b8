package ca

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/sys/pace"
)

// replicaSilence is how long a replica's report can stand still before the replica counts as gone.
const replicaSilence = 10 * time.Second

// Rotation replaces the root. It keeps no state of its own, so running it again carries on where it stopped.
type Rotation struct {
	Store Store
	// To is the new CA. If it is nil, a self-signed root is made, provided that the current CA is one too.
	To Files
	// Ignore lists places (node/NAME, vm/NAMESPACE/IP) that are not waited for.
	Ignore []string
	// Settle is the least time spent in the first step, for replicas that read the CA from a mount:
	// one that has not seen the rotation begin writes no report.
	Settle time.Duration
	// Replicas, if set, names the replicas that are running. One that is behind writes no report but still signs,
	// so each must be heard from.
	Replicas func(context.Context) ([]string, error)
	// Progress is called at the start of each step, with no list, and whenever what it waits for changes.
	Progress func(step Step, waitingFor []string)
}

// Run returns when every proxy trusts only the new root.
func (r *Rotation) Run(ctx context.Context) error {
	bundle, err := r.update(ctx, r.begin)
	if err != nil {
		return err
	}
	watch := &reportWatch{store: r.Store, beats: map[string]beat{}}
	for bundle.Step != "" {
		if err := r.await(ctx, bundle, watch); err != nil {
			return fmt.Errorf("stopped in step %q, which is safe to stay in; run the command again to resume: %w", bundle.Step, err)
		}
		done := bundle
		bundle, err = r.update(ctx, func(b *Bundle) (Files, error) {
			if b.Step != done.Step || b.Generation != done.Generation {
				return nil, nil // another run moved on, or the CA was edited: wait for what is there now
			}
			return nextStep(b)
		})
		if err != nil {
			return fmt.Errorf("leave step %q; run the command again to resume: %w", done.Step, err)
		}
	}
	reports, err := r.Store.Reports(ctx)
	for replica := range reports {
		err = errors.Join(err, r.Store.PutReport(ctx, replica, nil))
	}
	if err != nil {
		return fmt.Errorf("the root is rotated, but the replicas' reports are left over: %w", err)
	}
	return nil
}

// update applies change, and returns the CA as it then is. It never stores files that control would refuse.
func (r *Rotation) update(ctx context.Context, change func(*Bundle) (Files, error)) (result *Bundle, err error) {
	err = r.Store.Update(ctx, func(f Files) (Files, error) {
		if f == nil {
			return nil, errors.New("there is no CA here: control has not started yet, or has its CA from --signer-name or --cacerts")
		}
		if result, err = ParseBundle(f); err != nil {
			return nil, fmt.Errorf("the current CA: %w", err)
		}
		if f, err = change(result); err != nil || f == nil {
			return nil, err
		}
		result, err = ParseBundle(f)
		return f, err
	})
	return result, err
}

// begin returns the files of the first step, or nil if the rotation is under way.
func (r *Rotation) begin(b *Bundle) (Files, error) {
	if b.Step != "" && r.To == nil {
		return nil, nil
	}
	to, err := r.target(b)
	switch {
	case err != nil:
		return nil, err
	case b.Step == "":
		return beginRotation(b, to)
	case !to.cert.Equal(b.cert) && !slices.Equal(b.files[nextPrefix+CertFile], pki.EncodeCertificates(to.cert)):
		return nil, errors.New("a rotation to another CA is under way; finish it first, by running the command without --to")
	}
	return nil, nil
}

// target returns To, or else a new root to succeed b.
func (r *Rotation) target(b *Bundle) (to *Bundle, err error) {
	files := r.To
	if files == nil {
		if len(b.chain) > 0 || len(b.Roots) > 1 {
			return nil, errors.New("the CA is not a lone self-signed root, so its successor must come from your PKI: pass it with --to")
		}
		if files, err = NewRoot(strings.Join(b.cert.Subject.Organization, " ")); err != nil {
			return nil, err
		}
	}
	if to, err = ParseBundle(files); err != nil {
		return nil, fmt.Errorf("the new CA: %w", err)
	}
	return to, nil
}

func (r *Rotation) await(ctx context.Context, b *Bundle, watch *reportWatch) error {
	r.Progress(b.Step, nil)
	start := time.Now()
	var shown []string
	// Two clear looks in a row give a proxy time to install the certificate that it was just sent.
	for clearLooks := 0; clearLooks < 2; {
		if !pace.Sleep(ctx, ReportInterval) {
			return fmt.Errorf("%w, while waiting for %s", ctx.Err(), summary(shown))
		}
		var waits []string
		if live, all, err := watch.read(ctx); ctx.Err() != nil {
			continue
		} else if err != nil {
			waits = []string{"the replicas' reports: " + err.Error()}
		} else {
			waits = append(outstanding(b.Generation, live, all, r.Ignore), r.silent(ctx, live)...)
		}
		if b.Step == StepTrust && time.Since(start) < r.Settle {
			waits = append(waits, fmt.Sprintf("control: %v for the Secret to reach every replica's mount", r.Settle))
		}
		clearLooks++
		if len(waits) > 0 {
			clearLooks = 0
			if !slices.Equal(waits, shown) {
				r.Progress(b.Step, waits)
			}
			shown = waits
		}
	}
	return nil
}

// silent lists the running replicas with no live report. A report's name is its replica's and a random suffix.
func (r *Rotation) silent(ctx context.Context, live map[string]*Report) (waits []string) {
	if r.Replicas == nil {
		return nil
	}
	replicas, err := r.Replicas(ctx)
	if err != nil {
		return []string{"the list of control's replicas: " + err.Error()}
	}
	reporting := slices.Collect(maps.Keys(live))
	for _, replica := range replicas {
		if !slices.ContainsFunc(reporting, func(name string) bool { return strings.HasPrefix(name, replica+"-") }) {
			waits = append(waits, fmt.Sprintf("control replica %s: is not reporting", replica))
		}
	}
	return waits
}

func summary(waits []string) string {
	switch len(waits) {
	case 0:
		return "control"
	case 1:
		return waits[0]
	}
	return fmt.Sprintf("%s (and %d more)", waits[0], len(waits)-1)
}

// reportWatch tells live replicas from dead ones, by whether their reports move.
type reportWatch struct {
	store Store
	beats map[string]beat
}

type beat struct {
	count uint64
	moved time.Time // zero until it has been seen to move
}

func (w *reportWatch) read(ctx context.Context) (live, all map[string]*Report, err error) {
	stored, err := w.store.Reports(ctx)
	if err != nil {
		return nil, nil, err
	}
	live, all = map[string]*Report{}, map[string]*Report{}
	for replica, data := range stored {
		report, err := decodeReport(data)
		if err != nil {
			return nil, nil, fmt.Errorf("replica %s: %w", replica, err)
		}
		last, known := w.beats[replica]
		if known && last.count != report.Beat {
			last.moved = time.Now()
		}
		w.beats[replica] = beat{report.Beat, last.moved}
		all[replica] = report
		if time.Since(last.moved) < replicaSilence {
			live[replica] = report
		}
	}
	return live, all, nil
}
