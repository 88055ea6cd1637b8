package control

import (
	"bytes"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func TestAFollowerRestoresADeletedRootForALeaderThatNeverSawIt(t *testing.T) {
	t.Parallel()
	state := t.TempDir()
	start(t, options(t, state)).resign()
	before := expect.Must(ca.StateDir(state).Load())
	expect.NoError(t, os.Remove(filepath.Join(state, ca.StateFile)))

	start(t, options(t, state))
	if !maps.EqualFunc(expect.Must(ca.StateDir(state).Load()), before, bytes.Equal) {
		t.Error("the root has changed")
	}
}

func TestNoRootIsMadeWhileTheMeshTrustsALostOne(t *testing.T) {
	t.Parallel()
	state := setup.WriteFiles(t, t.TempDir(), map[string][]byte{ca.RootsFile: certificates.NewRoot("lost").RootPEM()})
	var log logBuffer
	o := options(t, state)
	o.Log = slog.New(slog.NewTextHandler(&log, nil))
	c := launch(t, o)
	expect.Eventually(t, "the remedy in the log", func() bool { return log.has("restore " + filepath.Join(state, ca.StateFile)) })
	if c.Ready() || expect.Must(ca.StateDir(state).Load()) != nil {
		t.Fatal("a root was made")
	}
	expect.Equal(t, "the status", c.Status(), ca.Status{RootLost: true})
	expect.NoError(t, os.Remove(filepath.Join(state, ca.RootsFile)))
	expect.Eventually(t, "a fresh start", c.Ready)
	expect.Equal(t, "the status", c.Status(), ca.Status{})
}
