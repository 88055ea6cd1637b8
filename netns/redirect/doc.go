// Package redirect captures a network namespace's TCP and DNS traffic for a proxy that listens inside it.
//
// A [Config] says what to capture. A [Redirector] writes it into a namespace with nftables or eBPF, compares it with
// what the kernel holds, and removes it. [Host] keeps the node's rules that let the kubelet's probes skip the proxy.
//
// The kernel is the only state. Nothing is stored or pinned, capture outlives the process that applied it, and any
// later process can verify or remove it. No other program is ever executed.
//
// The proxy must set [ProxyMark] on all of its sockets, and make its listeners transparent. It finds a connection's
// destination with SO_ORIGINAL_DST or, where that fails, as the accepted socket's local address.
package redirect
