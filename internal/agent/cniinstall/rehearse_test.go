package cniinstall

import (
	"os"
	"testing"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestARehearsalFindsWhatWouldStopTheInstallAndWritesNothing(t *testing.T) {
	initial := files{"10-pods.conflist": `{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp"}]}`}
	m := newMachine(t, Config{}, initial)
	expect.NoError(t, m.installer().Rehearse())
	m.wantFiles(initial)
	expect.Equal(t, "the binary is installed", exists(m.binary()), false)

	m.config.ConfName = "10-typo.conflist"
	expect.Error(t, m.installer().Rehearse(), "10-typo")
	m.config.ConfName = ""
	expect.NoError(t, os.Remove(m.config.BinarySource))
	expect.Error(t, m.installer().Rehearse(), m.config.BinarySource)
}
