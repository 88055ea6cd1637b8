// Package suggest turns recorded flows into policy, and judges policy by them. It does no I/O.
//
//  1. cluster.go says what each flow will need from now on, which may not be what it needed then.
//  2. servers.go and egress.go write the objects that allow just that, with selectors from selector.go.
//  3. replay.go puts the same needs to any proposed objects.
package suggest
