// Package terminal tells what an output can show.
package terminal

import (
	"io"
	"os"

	"golang.org/x/term"
)

// Is reports whether out is a terminal that understands escape sequences.
func Is(out io.Writer) bool {
	file, ok := out.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// WantsColor reports whether out can show colour, and the user has not turned it off.
func WantsColor(out io.Writer) bool { return Is(out) && os.Getenv("NO_COLOR") == "" }
