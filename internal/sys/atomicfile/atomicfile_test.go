package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

func TestAFileIsReplacedWholeOrNotAtAll(t *testing.T) {
	broken := errors.New("the source broke")
	for name, c := range map[string]struct {
		writer  Writer
		content io.Reader
		err     error
		want    string
		mode    fs.FileMode
	}{
		"replaced":       {Writer{Mode: 0o640}, strings.NewReader("new"), nil, "new", 0o640},
		"without a sync": {Writer{Mode: 0o640, NoSync: true}, strings.NewReader("new"), nil, "new", 0o640},
		"half read":      {Writer{Mode: 0o640}, io.MultiReader(strings.NewReader("ne"), iotest.ErrReader(broken)), broken, "old", 0o600},
		"linked":         {Writer{Mode: 0o640, Place: os.Link}, strings.NewReader("new"), fs.ErrExist, "old", 0o600},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			path := filepath.Join(dir, "file")
			expect.NoError(t, Write(path, []byte("old"), 0o600))
			if err := c.writer.Write(path, c.content); !errors.Is(err, c.err) {
				t.Errorf("got %v, want %v", err, c.err)
			}
			got, mode := string(expect.Must(os.ReadFile(path))), expect.Must(os.Stat(path)).Mode()
			if got != c.want || mode != c.mode {
				t.Errorf("the file holds %q with mode %v", got, mode)
			}
			if entries := expect.Must(os.ReadDir(dir)); len(entries) != 1 {
				t.Errorf("the directory holds %v", entries)
			}
		})
	}
}

func TestTheOwnerIsKeptOnlyOnRequest(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	expect.NoError(t, Write(path, nil, 0o600))
	if err := os.Chown(path, 1234, 1234); err != nil {
		t.Skipf("cannot give a file away: %v", err)
	}
	ownerAfter := func(w Writer) int {
		expect.NoError(t, w.Write(path, strings.NewReader("new")))
		return int(expect.Must(os.Stat(path)).Sys().(*syscall.Stat_t).Uid)
	}
	if uid := ownerAfter(Writer{KeepOwner: true}); uid != 1234 {
		t.Errorf("with KeepOwner, the owner is %d", uid)
	}
	if uid := ownerAfter(Writer{}); uid != os.Geteuid() {
		t.Errorf("without KeepOwner, the owner is %d", uid)
	}
}
