package telemetry

// The traffic counters move to the next proxy with the connections. A
// connection's opening moves with the connection itself, so that in each
// process, at each step, opened less closed is what that process has open.

// Totals are what a series has counted, apart from connections that are still open.
type Totals struct {
	Labels                      Labels
	RequestBytes, ResponseBytes uint64
	// Closed counts connections by their Flag's name.
	Closed map[string]uint64
}

// Withhold leaves the traffic series out of the metrics, while a predecessor's
// totals may be yet to come. A series that was scraped before they were added
// would show them as a burst of traffic.
func (t *Traffic) Withhold(withheld bool) { t.withheld.Store(withheld) }

// CountGiven counts a connection that another process has taken. It shows as closed here.
func (t *Traffic) CountGiven(labels Labels) {
	s, _ := t.acquire(&labels)
	s.given.Add(1)
	s.release(t.now())
}

// CountTaken counts the opening of a connection that another process has given.
func (t *Traffic) CountTaken(labels Labels) {
	s, _ := t.acquire(&labels)
	s.opened.Add(1)
	s.release(t.now())
}

// TakeTotals empties the counters. Only series with open connections remain.
func (t *Traffic) TakeTotals() (all []Totals) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for labels, s := range t.series {
		if s.users.Load() == 0 {
			delete(t.series, labels)
		}
		totals := Totals{Labels: labels, RequestBytes: s.request.Swap(0), ResponseBytes: s.response.Swap(0), Closed: map[string]uint64{}}
		ended := s.given.Swap(0)
		for flag := range flagCount {
			n := s.closed[flag].Swap(0)
			if n > 0 {
				totals.Closed[flag.String()] = n
				ended += n
			}
		}
		s.opened.Add(-ended)
		all = append(all, totals)
	}
	return all
}

// AddTotals counts what TakeTotals returned, here or in another process.
func (t *Traffic) AddTotals(all []Totals) {
	for _, totals := range all {
		s, _ := t.acquire(&totals.Labels)
		s.request.Add(totals.RequestBytes)
		s.response.Add(totals.ResponseBytes)
		for flag := range flagCount {
			n := totals.Closed[flag.String()]
			s.opened.Add(n)
			s.closed[flag].Add(n)
		}
		s.release(t.now())
	}
}
