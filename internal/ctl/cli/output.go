package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"github.com/ambientd/ambientd/internal/sys/terminal"
)

// format is the value of -o.
type format string

var formats = []string{"text", "json", "yaml"}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(value string) error {
	if !slices.Contains(formats, value) {
		return errors.New("it must be text, json or yaml")
	}
	*f = format(value)
	return nil
}

func addOutputFlag(cmd *cobra.Command) *format {
	f := format("text")
	cmd.Flags().VarP(&f, "output", "o", "text, json or yaml")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp)) // The flag exists.
	return &f
}

// print writes value as JSON or YAML, or else calls text.
func (f *format) print(cmd *cobra.Command, value any, text func(*printer)) error {
	switch *f {
	case "json":
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	case "yaml":
		data, err := yaml.Marshal(value)
		if err == nil {
			_, err = cmd.OutOrStdout().Write(data)
		}
		return err
	}
	p := newPrinter(cmd.OutOrStdout())
	text(p)
	return p.err
}

// printer is for text that cannot wait for the result. Under JSON or YAML it writes nothing.
func (f *format) printer(cmd *cobra.Command) *printer {
	if *f != "text" {
		return newPrinter(io.Discard)
	}
	return newPrinter(cmd.OutOrStdout())
}

// printer writes text for people, and keeps its first error.
type printer struct {
	out   io.Writer
	color bool
	err   error
}

func newPrinter(out io.Writer) *printer {
	return &printer{out: out, color: terminal.WantsColor(out)}
}

func (p *printer) good(text string) string { return p.paint("32", text) }
func (p *printer) warn(text string) string { return p.paint("33", text) }
func (p *printer) bad(text string) string  { return p.paint("31", text) }
func (p *printer) bold(text string) string { return p.paint("1", text) }

func (p *printer) paint(code, text string) string {
	if !p.color {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[0m"
}

var colorCode = regexp.MustCompile("\x1b\\[(?:0|1|3[123])m")

// linef writes one line. Names and messages come from the cluster, so every
// control character but our own colours is replaced.
func (p *printer) linef(layout string, args ...any) {
	line := fmt.Sprintf(layout, args...)
	var b strings.Builder
	from := 0
	if p.color {
		for _, code := range colorCode.FindAllStringIndex(line, -1) {
			b.WriteString(printable(line[from:code[0]]) + line[code[0]:code[1]])
			from = code[1]
		}
	}
	if p.err == nil {
		_, p.err = fmt.Fprintln(p.out, b.String()+printable(line[from:]))
	}
}

func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// table writes rows in aligned columns. Unlike text/tabwriter, it gives colours no width.
func (p *printer) table(rows ...[]string) {
	width := func(cell string) int { return utf8.RuneCountInString(colorCode.ReplaceAllString(cell, "")) }
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], width(cell))
		}
	}
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			line.WriteString(cell + strings.Repeat(" ", widths[i]-width(cell)+2))
		}
		p.linef("%s", strings.TrimRight(line.String(), " "))
	}
}
