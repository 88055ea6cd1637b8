// Package telemetry is what the proxy tells about its work: logs, the access
// log and traffic metrics in ztunnel's formats, and the headers that describe a
// connection to the next hop.
//
// What is called for each connection may run on an event loop. It never waits
// for I/O, and holds a lock only to copy a line or look up a series.
package telemetry
