// Package netns finds, holds and enters Linux network namespaces.
//
// An [NS] owns one descriptor, which keeps its namespace alive until Close. [Open], [FromFD], [New] and [Finder] never
// return the host's namespace, so a wrong path cannot lead to a change on the node. "The host" is the namespace that
// this process runs in; [Host] is the one way to get it.
//
// Only [NS.Do] and [NS.Socket] move a thread, and both move it back. Do not call them from a thread that other code
// has moved to another namespace.
package netns
