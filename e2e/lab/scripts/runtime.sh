# shellcheck shell=bash
# The container runtimes. RUNTIME names one, and each has three functions:
#
#   NAME_prepare ROOT   writes its configuration on a node's disk
#   NAME_run            is the daemon, inside the node
#   NAME_load NODE IMAGE...   imports the archive on standard input

CRI_SOCKET=/run/containerd/containerd.sock RUNTIME_PROGRAMS=(containerd containerd-shim-runc-v2 ctr runc)

runtime() { "${RUNTIME}_run"; }
load() { # NODE IMAGE...
	await "the runtime of $1" in_node "$1" test -S "$CRI_SOCKET"
	"${RUNTIME}_load" "$@"
}

containerd_prepare() {
	mkdir "$1/etc/containerd"
	cat >"$1/etc/containerd/config.toml" <<E
version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/probe:lab"
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
  conf_dir = "/etc/cni/net.d"
E
}
containerd_run() { exec containerd; }
containerd_load() { in_node "$1" ctr -n k8s.io images import -; }

# Version 2 converts the configuration of version 1 as it reads it.
containerd2_prepare() { containerd_prepare "$@"; }
containerd2_run() { containerd_run; }
containerd2_load() { containerd_load "$@"; }
