# shellcheck shell=bash
# The container runtimes. RUNTIME names one, and each has three functions:
#
#   NAME_prepare ROOT   writes its configuration on a node's disk
#   NAME_run            is the daemon, inside the node
#   NAME_load NODE IMAGE...   imports the archive on standard input

case $RUNTIME in
crio) CRI_SOCKET=/run/crio/crio.sock RUNTIME_PROGRAMS=(crio pinns runc) ;;
*) CRI_SOCKET=/run/containerd/containerd.sock RUNTIME_PROGRAMS=(containerd containerd-shim-runc-v2 ctr runc) ;;
esac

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

crio_prepare() {
	mkdir -p "$1"/{etc/{crio,containers},var/tmp}
	echo 'unqualified-search-registries = []' >"$1/etc/containers/registries.conf"
	echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$1/etc/containers/policy.json"
	cat >"$1/etc/containers/storage.conf" <<E
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
E
	cat >"$1/etc/crio/crio.conf" <<E
[crio.runtime]
cgroup_manager = "cgroupfs"
default_runtime = "runc"
irqbalance_config_restore_file = "disable"
[crio.runtime.runtimes.runc]
runtime_path = "/lab/bin/runc-lenient"
monitor_cgroup = "pod"
[crio.image]
pause_image = "localhost/probe:lab"
pause_command = "/probe"
E
	# The machine may have no hugetlb cgroup, and may not let an OOM score be
	# lowered. containerd has settings to ask for neither, and CRI-O has none.
	cat >"$1/lab/bin/runc-lenient" <<'E'
#!/bin/bash
if [[ " $* " =~ \ create\ .*--bundle\ ([^ ]+) ]]; then
	/usr/bin/sed -i -E 's/"hugepageLimits"/"ignored"/; /"oomScoreAdj": -/s/"oomScoreAdj"/"ignored"/' "${BASH_REMATCH[1]}/config.json"
fi
exec /lab/bin/runc "$@"
E
	chmod +x "$1/lab/bin/runc-lenient"
}
crio_run() { exec crio; }
# CRI-O has no import, but shares its store with other programs.
crio_load() {
	# shellcheck disable=SC2016 # the node's shell expands these
	in_node "$1" bash -ec 'archive=$(mktemp); cat >"$archive"
		for name; do skopeo copy -q "docker-archive:$archive:$name" "containers-storage:$name"; done
		rm "$archive"' - "${@:2}"
}
