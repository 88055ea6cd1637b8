package traffic

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

func (s Security) color() string {
	return map[Security]string{MTLS: "#1a7f37", Plaintext: "#bf8700", Denied: "#cf222e", Failed: "#6e7781"}[s]
}

// DOT draws flows for Graphviz.
func DOT(flows []Flow) string {
	var b strings.Builder
	b.WriteString("digraph mesh {\n  rankdir=LR\n  node [shape=box, style=rounded]\n")
	for _, f := range flows {
		fmt.Fprintf(&b, "  %q -> %q [label=%q, color=%q]\n", f.Source, f.Destination, f.Security, f.Security.color())
	}
	return b.String() + "}\n"
}

// SVG draws sources on the left and destinations on the right, which needs no
// layout engine and stays legible with cycles.
func SVG(flows []Flow) string {
	const margin, row, gap, letter = 20, 60, 360, 8
	var sources, destinations []string
	box := 0
	for _, f := range flows {
		sources, destinations = append(sources, f.Source), append(destinations, f.Destination)
		box = max(box, letter*max(len(f.Source), len(f.Destination))+margin)
	}
	slices.Sort(sources)
	slices.Sort(destinations)
	sources, destinations = slices.Compact(sources), slices.Compact(destinations)
	middle := func(column []string, name string) int { return slices.Index(column, name)*row + row/2 }
	left, right := margin+box, margin+box+gap

	var b strings.Builder
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="monospace" font-size="13" text-anchor="middle">`+"\n",
		right+box+margin, max(len(sources), len(destinations), 1)*row)
	b.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for _, f := range flows {
		// Each kind has a lane, so that the flows of one pair do not cover each other.
		lane := slices.Index([]Security{MTLS, Plaintext, Denied, Failed}, f.Security)
		from, to := middle(sources, f.Source)+lane*8-12, middle(destinations, f.Destination)+lane*8-12
		along := (lane + 1) * gap / 5
		fmt.Fprintf(&b, `<g fill="%s"><path d="M%d %dL%d %dl-8 -3v6l8 -3" stroke="%[1]s"/><text x="%[6]d" y="%[7]d">%[8]s</text></g>`+"\n",
			f.Security.color(), left, from, right, to, left+along, from+(to-from)*along/gap-3, f.Security)
	}
	for i, column := range [][]string{sources, destinations} {
		x := margin + i*(box+gap)
		for _, name := range column {
			y := middle(column, name)
			fmt.Fprintf(&b, `<rect x="%d" y="%d" width="%d" height="36" rx="6" fill="#f6f8fa" stroke="#57606a"/><text x="%d" y="%d">%s</text>`+"\n",
				x, y-18, box, x+box/2, y+4, html.EscapeString(name))
		}
	}
	return b.String() + "</svg>\n"
}
