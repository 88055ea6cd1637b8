package telemetry

import (
	"errors"
	"log/slog"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ambientd/ambientd/internal/mesh"
)

const accessScope = "access"

// Record follows one connection. End it with Close or Release, once.
type Record struct {
	traffic *Traffic
	series  *series
	labels  *Labels // the series' own, unless the series is the overflow

	source, destination                  netip.AddrPort
	authority, sourcePod, destinationPod string

	start             time.Duration // on the Traffic's clock
	request, response atomic.Uint64
	ended             atomic.Bool
}

// Saved is a Record as plain data, for another process to Resume.
type Saved struct {
	Facts
	Start         time.Time
	RequestBytes  uint64
	ResponseBytes uint64
}

// Open counts a new connection.
func (t *Traffic) Open(f *Facts) *Record {
	r := t.record(f, t.now())
	r.series.opened.Add(1)
	if t.accessLevel.Level() <= slog.LevelDebug && t.opts.AccessFilter.matches(f, false, 0) {
		t.logs.end(t.accessLine(time.Now(), slog.LevelDebug, "connection opened", f))
	}
	return r
}

// Resume continues a connection that another process opened. It counts nothing,
// and only the access log includes the bytes so far. See CountTaken and AddTotals.
func (t *Traffic) Resume(s *Saved) *Record {
	r := t.record(&s.Facts, min(s.Start.Sub(t.epoch), t.now()))
	r.request.Store(s.RequestBytes)
	r.response.Store(s.ResponseBytes)
	return r
}

func (t *Traffic) record(f *Facts, start time.Duration) *Record {
	r := &Record{
		traffic: t, start: start, source: f.SourceAddr, destination: f.DestinationAddr,
		authority: f.Authority, sourcePod: f.SourcePod, destinationPod: f.DestinationPod,
	}
	r.series, r.labels = t.acquire(&f.Labels)
	return r
}

// AddRequest counts bytes from the client to the server.
func (r *Record) AddRequest(n int) {
	r.request.Add(uint64(n))
	r.series.request.Add(uint64(n))
}

// AddResponse counts bytes from the server to the client.
func (r *Record) AddResponse(n int) {
	r.response.Add(uint64(n))
	r.series.response.Add(uint64(n))
}

// Save returns the record's present state. The record stays open.
func (r *Record) Save() Saved {
	return Saved{
		Facts: Facts{
			Labels: *r.labels, SourceAddr: r.source, DestinationAddr: r.destination,
			Authority: r.authority, SourcePod: r.sourcePod, DestinationPod: r.destinationPod,
		},
		Start:        r.traffic.epoch.Add(r.start),
		RequestBytes: r.request.Load(), ResponseBytes: r.response.Load(),
	}
}

// Release ends the record without counting or logging a close, because
// another process has taken the connection.
func (r *Record) Release() {
	if !r.ended.Swap(true) {
		r.series.release(r.traffic.now())
	}
}

// Close counts and logs the end of the connection. An error with NoFlag is
// flagged as Denied if it is a *mesh.Denial, and else as ConnectFailure.
func (r *Record) Close(flag Flag, err error) {
	if r.ended.Swap(true) {
		return
	}
	t, at, level := r.traffic, time.Now(), slog.LevelInfo
	if err != nil {
		level = slog.LevelError
		flag = flag.orCause(err)
	}
	if flag == CertRevoked {
		t.CountRevoked(r.labels.Inbound)
	}
	now := at.Sub(t.epoch)
	r.series.closed[flag].Add(1)
	r.series.release(now)
	if level < t.accessLevel.Level() {
		return
	}
	s := r.Save()
	if !t.opts.AccessFilter.matches(&s.Facts, err != nil, now-r.start) {
		return
	}
	sent, received := s.RequestBytes, s.ResponseBytes
	if s.Inbound {
		sent, received = received, sent
	}
	ln := t.accessLine(at, level, "connection complete", &s.Facts)
	ln.number("bytes_sent", sent)
	ln.number("bytes_recv", received)
	ln.key("duration")
	ln.buf = append(strconv.AppendInt(append(ln.buf, '"'), (now-r.start).Milliseconds(), 10), `ms"`...)
	if err != nil {
		ln.text("error", err.Error())
	}
	t.logs.end(ln)
}

func (f Flag) orCause(err error) Flag {
	_, denied := errors.AsType[*mesh.Denial](err)
	switch {
	case f != NoFlag:
		return f
	case denied:
		return Denied
	}
	return ConnectFailure
}

// Failed counts and logs a connection that ended before it had a route or a target. The flag is taken as by Close.
func (t *Traffic) Failed(f *Facts, flag Flag, err error) {
	s, _ := t.acquire(&f.Labels)
	s.opened.Add(1)
	s.closed[flag.orCause(err)].Add(1)
	s.release(t.now())
	if t.accessLevel.Level() <= slog.LevelWarn && t.opts.AccessFilter.matches(f, true, 0) {
		ln := t.accessLine(time.Now(), slog.LevelWarn, "connection failed", f)
		ln.text("error", err.Error())
		t.logs.end(ln)
	}
}

func (t *Traffic) accessLine(at time.Time, level slog.Level, message string, f *Facts) *line {
	ln := t.logs.begin(at, level, accessScope, message)
	ln.address("src.addr", f.SourceAddr)
	ln.known("src.workload", f.SourcePod)
	ln.known("src.namespace", f.Source.Namespace)
	ln.known("src.identity", f.identity(&f.Source))
	ln.known("src.cluster", f.Source.Cluster)
	ln.address("dst.addr", f.DestinationAddr)
	ln.word("dst.hbone_addr", f.Authority)
	ln.known("dst.service", f.Service.Hostname)
	ln.known("dst.workload", f.DestinationPod)
	ln.known("dst.namespace", f.Destination.Namespace)
	ln.known("dst.identity", f.identity(&f.Destination))
	ln.known("dst.cluster", f.Destination.Cluster)
	ln.text("direction", f.direction())
	return ln
}

// identity is a peer's principal, if the connection proved it.
func (l *Labels) identity(p *Peer) string {
	if l.MutualTLS {
		return p.Principal
	}
	return ""
}

func (l *Labels) direction() string {
	if l.Inbound {
		return "inbound"
	}
	return "outbound"
}
