package traffic

import (
	"cmp"
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The kinds differ in their dashes and labels too, for readers who cannot tell the colours apart.
func (s Security) style() (color, dashes string) {
	switch s {
	case MTLS:
		return "#1a7f37", "none"
	case Plaintext:
		return "#9a6700", "7 3"
	case Denied:
		return "#cf222e", "2 3"
	}
	return "#6e7781", "2 3"
}

// DOT draws flows for Graphviz.
func DOT(flows []Flow) string {
	var b strings.Builder
	b.WriteString("digraph mesh {\n  rankdir=LR\n  node [shape=box, style=rounded]\n")
	for _, f := range flows {
		color, _ := f.Security.style()
		fmt.Fprintf(&b, "  %q -> %q [label=%q, color=%q, fontcolor=%[4]q]\n", f.Source, f.Destination, f.Security, color)
	}
	return b.String() + "}\n"
}

const (
	margin     = 20
	boxHeight  = 44
	bend       = 56 // the room between two columns
	letter     = 8  // the width of a character, which a monospace font lets us know
	labelWidth = 110
)

// canvas knows where the columns are.
type canvas struct {
	strings.Builder
	lefts, widths []float64
}

// SVG draws each workload once, with callers to the left of what they call.
func SVG(flows []Flow) string {
	columns, edges := layOut(flows)
	var c canvas
	x, top, bottom := float64(margin), math.Inf(1), math.Inf(-1)
	for i, column := range columns {
		width := float64(i % 2 * labelWidth)
		for _, item := range column {
			namespace, name := splitName(item.name)
			width = max(width, float64(letter*max(len(namespace), len(name))+margin))
			top, bottom = min(top, item.y-item.height/2), max(bottom, item.y+item.height/2)
		}
		c.lefts, c.widths, x = append(c.lefts, x), append(c.widths, width), x+width+bend
	}
	if len(flows) == 0 {
		x, top, bottom = 200, -margin, margin
	}
	width, height := x-bend+margin, bottom-top+margin
	fmt.Fprintf(&c, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%.0f" viewBox="0 %.0f %.0[1]f %.0[2]f" font-family="monospace" font-size="13" text-anchor="middle">`+"\n",
		width, height, top-margin/2)
	fmt.Fprintf(&c, `<rect y="%.0f" width="100%%" height="100%%" fill="white"/>`+"\n", top-margin/2)
	if len(flows) == 0 {
		fmt.Fprintf(&c, `<text x="%.0f" y="4">No traffic</text>`+"\n", width/2)
	}
	for _, e := range edges {
		c.edge(e)
	}
	for _, column := range columns {
		for _, item := range column {
			if item.name != "" {
				c.box(item)
			}
		}
	}
	return c.String() + "</svg>\n"
}

func splitName(text string) (namespace, name string) {
	if namespace, name, ok := strings.Cut(text, "/"); ok {
		return namespace, name
	}
	return "", text
}

func (c *canvas) box(item *cell) {
	x, width := c.lefts[item.column], c.widths[item.column]
	fmt.Fprintf(c, `<rect x="%.0f" y="%.0f" width="%.0f" height="%d" rx="6" fill="#f6f8fa" stroke="#57606a"/>`, x, item.y-boxHeight/2, width, boxHeight)
	namespace, name := splitName(item.name)
	baseline := item.y + 4
	if namespace != "" {
		fmt.Fprintf(c, `<text x="%.0f" y="%.0f" font-size="11" fill="#57606a">%s</text>`, x+width/2, item.y-5, html.EscapeString(namespace))
		baseline += 8
	}
	fmt.Fprintf(c, `<text x="%.0f" y="%.0f" font-weight="bold" fill="#1f2328">%s</text>`+"\n", x+width/2, baseline, html.EscapeString(name))
}

// port spreads the edges at one side of a box over its height, in the order of their slots.
func port(box *cell, side []*cell, slot *cell) float64 {
	order := slices.SortedStableFunc(slices.Values(side), func(a, b *cell) int { return cmp.Compare(a.y, b.y) })
	return box.y + boxHeight*(float64(slices.Index(order, slot)+1)/float64(len(order)+1)-0.5)
}

func (c *canvas) edge(e edge) {
	first, last, slots := e.cells[0], e.cells[len(e.cells)-1], e.cells[1:len(e.cells)-1]
	label := slots[0]
	startX, startY := c.lefts[first.column]+c.widths[first.column], port(first, first.right, label)
	x, y := startX, startY
	path := fmt.Sprintf("M%.0f %.0f", x, y)
	curve := func(toX, toY float64) {
		path += fmt.Sprintf("C%.0f %.0f %.0[1]f %.0[3]f %.0[4]f %.0[3]f", (x+toX)/2, y, toY, toX)
		x, y = toX, toY
	}
	for _, slot := range slots {
		curve(c.lefts[slot.column], slot.y)
		x += c.widths[slot.column]
		path += fmt.Sprintf("H%.0f", x)
	}
	const head = 8
	arrowX, arrowY, arrowLength := startX, startY, head
	if first == last { // Replicas of one workload call each other.
		path += fmt.Sprintf("a3 3 0 0 1 0 6H%.0f", c.lefts[label.column])
		x, y, arrowY = c.lefts[label.column], y+6, startY+6
		curve(startX, arrowY)
	} else {
		curve(c.lefts[last.column]-head, port(last, last.left, slots[len(slots)-1]))
		if e.backward {
			path += fmt.Sprint("h", head)
		} else {
			arrowX, arrowY, arrowLength = x+head, y, -head
		}
	}
	color, dashes := e.Security.style()
	fmt.Fprintf(c, `<g fill="%s"><title>%s to %s: %.0f connections</title>`, color, html.EscapeString(e.Source), html.EscapeString(e.Destination), e.Connections)
	fmt.Fprintf(c, `<path d="%s" fill="none" stroke="%s" stroke-width="1.5" stroke-dasharray="%s"/><path d="M%.0f %.0fl%d -4v8z"/>`, path, color, dashes, arrowX, arrowY, arrowLength)
	fmt.Fprintf(c, `<text x="%.0f" y="%.0f" font-size="11">%s <tspan fill="#57606a">%s</tspan></text></g>`+"\n", c.lefts[label.column]+labelWidth/2, label.y-4, e.Security, count(e.Connections))
}

func count(n float64) string {
	for _, unit := range []string{"", "k", "M"} {
		if n < 9999.5 {
			return fmt.Sprintf("%.0f%s", n, unit)
		}
		n /= 1000
	}
	return fmt.Sprintf("%.0fG", n)
}
