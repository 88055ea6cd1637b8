// Package handover moves sockets, and the state that goes with them, from a
// running proxy (the predecessor) to the one that replaces it (the successor).
//
//	successor                      predecessor
//	hello: versions it reads  ->
//	                          <-   welcome: the version, and the pods served
//	  (syncs its configuration, pods and certificates)
//	begin                     ->
//	                               (stops using a parcel's sockets)
//	                          <-   offer: the parcel and its descriptors
//	accept, or decline        ->
//	                          <-   commit
//	  (starts using them)
//	                          ...  more parcels
//	                          <-   done
//
// The write of commit is the instant at which a parcel changes hands. The
// successor touches no socket before it has read commit. The predecessor takes
// a parcel back only if it has not written commit, and then never will. So
// whichever process dies, and whenever, at most one of them uses a parcel's
// keys and sequence numbers.
//
// format.go defines a parcel. Parcels hold keys, so they cross a root-only Unix
// socket and touch no disk.
package handover
