package demo

import (
	"fmt"
	"strings"

	"github.com/ambientd/ambientd/internal/sys/terminal"
)

// ANSI styles.
const (
	bold  = "1"
	red   = "31"
	green = "32"
)

func (d *demo) paint(style, text string) string {
	if !terminal.WantsColor(d.Out) {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

func (d *demo) heading(text string) {
	d.step++
	if d.step > 1 {
		fmt.Fprintln(d.Out)
	}
	fmt.Fprintln(d.Out, d.paint(bold, fmt.Sprintf("%d. %s", d.step, text)))
}

func (d *demo) fact(name, format string, args ...any) {
	fmt.Fprintf(d.Out, "   %-12s %s\n", name, fmt.Sprintf(format, args...))
}

func printable(data []byte) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '.'
		}
		return r
	}, string(data))
}
