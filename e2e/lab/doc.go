// Package lab runs real Kubernetes for tests and benchmarks, with no container
// engine, registry or network.
//
// [Start] makes a cluster out of Linux namespaces. Its "fabric" is a network
// namespace that holds etcd and kube-apiserver, and has no route out. With
// [Options.APIOnly] that is all, and several may run at once. Otherwise the
// fabric also holds the controller manager, the scheduler and CoreDNS, and
// a bridge joins it to two nodes, each with its own root, runtime, kubelet and
// kube-proxy. A [Platform] chooses their runtime and pod network. [Attach] uses a
// cluster that another process started, and [FromKubeconfig] any other cluster.
//
// The caller stays in its own network. It reaches the fabric through
// [Cluster.Config], [Cluster.DialContext], [Cluster.Listen] and
// [Cluster.Command].
package lab
