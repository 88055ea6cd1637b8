package sandbox

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func dirWith(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for _, name := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestADirectoryOfTheUsersOwnIsNeverCleared(t *testing.T) {
	dir := dirWith(t, "logs/precious.log")
	if _, err := claimStateDir(dir); err == nil || !strings.Contains(err.Error(), "no sandbox made") {
		t.Errorf("claiming it gave %v", err)
	}
	if err := Open(dir).Down(t.Context()); err != nil {
		t.Error(err)
	}
	if _, err := os.Stat(filepath.Join(dir, "logs/precious.log")); err != nil {
		t.Error(err)
	}
}

func TestDownClearsUpAfterAKilledSupervisor(t *testing.T) {
	dir := dirWith(t, planName, socketName, "logs/control.log", "notes.txt")
	if err := Open(dir).Down(t.Context()); err != nil {
		t.Fatal(err)
	}
	if left, _ := os.ReadDir(dir); len(left) != 1 || left[0].Name() != "notes.txt" {
		t.Errorf("left %v, want only the user's file", left)
	}
}
