package traffic

import (
	"cmp"
	"maps"
	"slices"
)

// A drawing is laid out in columns, with callers to the left of what they call:
//
//  1. Each workload gets an even column. An edge that would close a cycle is laid backwards.
//  2. Each edge gets a slot in every column that it crosses, so it never runs behind a workload.
//     Its first slot holds its label, so labels never cover each other.
//  3. Sweeps in both directions move each cell towards its neighbours, which removes most crossings.

const (
	boxRow    = 64 // the height that a cell takes
	labelRow  = 30
	bareRow   = 12
	layoutRun = 9 // odd, so that the last sweep goes the way the eye does
)

// cell is a workload, or a slot of an edge.
type cell struct {
	name        string // of a workload
	column      int
	height, y   float64
	left, right []*cell
}

// edge is a flow's cells from left to right.
type edge struct {
	Flow
	cells    []*cell
	backward bool
}

func layOut(flows []Flow) (columns [][]*cell, edges []edge) {
	boxes := rank(flows)
	add := func(c *cell) *cell {
		for len(columns) <= c.column {
			columns = append(columns, nil)
		}
		columns[c.column] = append(columns[c.column], c)
		return c
	}
	for _, name := range slices.Sorted(maps.Keys(boxes)) {
		add(boxes[name])
	}
	for _, f := range flows {
		from, to := boxes[f.Source], boxes[f.Destination]
		e := edge{Flow: f, backward: from.column > to.column}
		if e.backward {
			from, to = to, from
		}
		e.cells = []*cell{from, add(&cell{column: from.column + 1, height: labelRow})}
		for column := from.column + 2; column < to.column; column++ {
			e.cells = append(e.cells, add(&cell{column: column, height: bareRow}))
		}
		e.cells = append(e.cells, to)
		for i, next := range e.cells[1:] {
			if c := e.cells[i]; next.column > c.column {
				c.right, next.left = append(c.right, next), append(next.left, c)
			}
		}
		edges = append(edges, e)
	}
	for sweep := range layoutRun {
		for i := range columns {
			if sweep%2 == 0 {
				settle(columns[i], func(c *cell) []*cell { return c.left })
			} else {
				settle(columns[len(columns)-1-i], func(c *cell) []*cell { return c.right })
			}
		}
	}
	return columns, edges
}

// rank takes next the workload with the fewest callers still to come, which
// leaves few edges backwards, and puts it to the right of its neighbours so far.
func rank(flows []Flow) map[string]*cell {
	callers, callees, toCome := map[string][]string{}, map[string][]string{}, map[string]int{}
	for _, f := range flows {
		toCome[f.Source] += 0
		if f.Source != f.Destination && !slices.Contains(callers[f.Destination], f.Source) {
			callers[f.Destination], callees[f.Source] = append(callers[f.Destination], f.Source), append(callees[f.Source], f.Destination)
			toCome[f.Destination]++
		}
	}
	boxes := map[string]*cell{}
	for waiting := slices.Sorted(maps.Keys(toCome)); len(waiting) > 0; {
		next := slices.MinFunc(waiting, func(a, b string) int {
			return cmp.Or(cmp.Compare(toCome[a], toCome[b]), cmp.Compare(len(callees[b]), len(callees[a])))
		})
		box := &cell{name: next, height: boxRow}
		for _, neighbour := range slices.Concat(callers[next], callees[next]) {
			if placed := boxes[neighbour]; placed != nil {
				box.column = max(box.column, placed.column+2)
			}
		}
		for _, callee := range callees[next] {
			toCome[callee]--
		}
		boxes[next], waiting = box, slices.DeleteFunc(waiting, func(name string) bool { return name == next })
	}
	return boxes
}

// settle moves each cell as near to the mean of its neighbours as it can be without overlap.
func settle(column []*cell, neighbours func(*cell) []*cell) {
	for _, c := range column {
		if others := neighbours(c); others != nil {
			c.y = 0
			for _, other := range others {
				c.y += other.y / float64(len(others))
			}
		}
	}
	slices.SortStableFunc(column, func(a, b *cell) int { return cmp.Compare(a.y, b.y) })
	// Cells that would overlap form a stack, whose top is the mean of what each asks for.
	type stack struct {
		cells       []*cell
		top, height float64
	}
	var stacks []stack
	for _, c := range column {
		s := stack{[]*cell{c}, c.y - c.height/2, c.height}
		for len(stacks) > 0 {
			above := stacks[len(stacks)-1]
			if above.top+above.height <= s.top {
				break
			}
			share := float64(len(s.cells)) / float64(len(s.cells)+len(above.cells))
			s = stack{append(above.cells, s.cells...), above.top + share*(s.top-above.height-above.top), above.height + s.height}
			stacks = stacks[:len(stacks)-1]
		}
		stacks = append(stacks, s)
	}
	for _, s := range stacks {
		for _, c := range s.cells {
			c.y, s.top = s.top+c.height/2, s.top+c.height
		}
	}
}
