package control

import (
	"bytes"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/testkit/catest"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAFollowerRestoresADeletedRootForALeaderThatNeverSawIt(t *testing.T) {
	t.Parallel()
	state := t.TempDir()
	start(t, options(t, state)).resign()
	before := catest.Must(ca.StateDir(state).Load())
	expect.NoError(t, os.Remove(filepath.Join(state, ca.StateFile)))

	start(t, options(t, state))
	if !maps.EqualFunc(catest.Must(ca.StateDir(state).Load()), before, bytes.Equal) {
		t.Error("the root has changed")
	}
}

func TestNoRootIsMadeWhileTheMeshTrustsALostOne(t *testing.T) {
	t.Parallel()
	state := catest.WriteFiles(t, t.TempDir(), map[string][]byte{ca.RootsFile: catest.NewRoot("lost").RootPEM()})
	var log logBuffer
	o := options(t, state)
	o.Log = slog.New(slog.NewTextHandler(&log, nil))
	c := launch(t, o)
	expect.Eventually(t, "the remedy in the log", func() bool { return log.has("restore " + filepath.Join(state, ca.StateFile)) })
	if c.Ready() || catest.Must(ca.StateDir(state).Load()) != nil {
		t.Fatal("a root was made")
	}
	expect.NoError(t, os.Remove(filepath.Join(state, ca.RootsFile)))
	expect.Eventually(t, "a fresh start", c.Ready)
}
