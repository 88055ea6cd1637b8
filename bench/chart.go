package main

import (
	"bytes"
	"fmt"
	"html"
	"strings"
)

// drawChart draws one measure as SVG: a group of bars for each trial, each bar a
// median with a line from the lowest round to the highest.
func drawChart(results []*result, subjects []string) []byte {
	const width, left, barSpace, row = 720, 130, 510, 20
	var largest float64
	for _, r := range results {
		for _, s := range r.Subjects {
			largest = max(largest, s.Max)
		}
	}
	x := func(value float64) float64 {
		if value <= 0 {
			return left
		}
		return left + barSpace*value/largest
	}

	var body bytes.Buffer
	text := func(x float64, y int, attributes, content string) {
		fmt.Fprintf(&body, "<text x=\"%.1f\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(content))
	}
	first, direction := results[0], "lower"
	if first.HigherIsBetter {
		direction = "higher"
	}
	title := fmt.Sprintf("%s: %s, %s (%s is better)", first.Section, first.Name, first.Unit, direction)
	text(16, 28, `font-size="16" font-weight="bold"`, title)
	y := 40
	for _, r := range results {
		y += row
		text(16, y, `font-weight="bold"`, r.Section+"/"+r.Trial)
		y += row / 3
		for _, subject := range subjects {
			s := r.Subjects[subject]
			if s == nil {
				continue
			}
			text(left-8, y+13, `text-anchor="end"`, subject)
			fmt.Fprintf(&body, "<rect x=\"%d\" y=\"%d\" width=\"%.1f\" height=\"16\" fill=\"%s\"/>\n", left, y, x(s.Median)-left, barColor(subject))
			fmt.Fprintf(&body, "<path d=\"M%.1f %dH%.1f\" stroke=\"#1f2328\"/>\n", x(s.Min), y+8, x(s.Max))
			text(x(s.Max)+6, y+13, "", formatNumber(s.Median))
			y += row
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">
<title>%s</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, width, y+12, html.EscapeString(title), body.Bytes())
}

func barColor(subject string) string {
	switch {
	case strings.HasPrefix(subject, "ambientd"):
		return "#4c9be8"
	case subject == referenceSubject, strings.HasPrefix(subject, referenceAgent):
		return "#f0a14b"
	}
	return "#c4cad1"
}
