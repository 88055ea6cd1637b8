# shellcheck shell=bash
# Hosts. The fabric and each node are one init process in namespaces of their
# own, which keeps that host's daemons running.

# A host is known by its init's pid AND start time, so that a stale file can
# never name somebody else's process.
pid_of() {
	local pid born stat
	{ read -r pid born <"$LAB_DIR/$1/init" && read -ra stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
	[[ ${stat[21]} == "$born" && ${stat[2]} != Z ]] && echo "$pid"
}
gone() { ! pid_of "$1"; }
enter() { # HOST NSENTER-FLAGS... -- CMD...
	local pid; pid=$(pid_of "$1") || die "$1 is not running"; shift
	nsenter -t "$pid" "$@"
}
in_net() { enter "$1" -n -- "${@:2}"; }
in_node() { enter "$1" -a -- env -i PATH=/lab/bin:/usr/sbin:/usr/bin "${@:2}"; }

# The lab's subtree hangs below the caller's own cgroup in every hierarchy, so
# whatever limits apply to the caller apply to the cluster too.
make_cgroups() {
	local id ctl path mnt top d
	while IFS=: read -r id ctl path; do
		if [[ $id == 0 ]]; then mnt=$(findmnt -nf -t cgroup2 -o TARGET) || continue
		else mnt=$(findmnt -nf -t cgroup -O "$ctl" -o TARGET) || continue; fi
		top=$mnt${path%/}/ambientd-lab-$$
		echo "$top $mnt ${ctl:--}" >>"$LAB_DIR/cgroups"
		for d in "$top" "$top/fabric" "${NODES[@]/#/$top/}"; do
			mkdir "$d"
			if [[ ,$ctl, == *,cpuset,* ]]; then # a new v1 cpuset is empty and refuses tasks
				cat "$d/../cpuset.cpus" >"$d/cpuset.cpus"; cat "$d/../cpuset.mems" >"$d/cpuset.mems"
			fi
		done
		# By default the scheduler would give the whole cluster the share of one process.
		if [[ ,$ctl, == *,cpu,* ]]; then echo 8192 >"$top/cpu.shares"; fi
	done </proc/self/cgroup
}
remove_cgroups() { # [HOST]: all of them, or those that HOST made
	local top _
	[[ -f $LAB_DIR/cgroups ]] || return 0
	while read -r top _; do
		[[ $top == /sys/fs/cgroup/*ambientd-lab-* && -d $top ]] || continue
		find "$top/${1:-}" -mindepth $# -depth -type d -exec rmdir {} + || return 1
	done <"$LAB_DIR/cgroups"
}

spawn() { # HOST
	mkdir -p "$LAB_DIR/$1"; rm -f "$LAB_DIR/$1/wired"; touch "$LAB_DIR/cgroups"
	(
		while read -r top _; do echo 0 >"$top/$1/cgroup.procs"; done <"$LAB_DIR/cgroups" # 0 = myself
		exec setsid env -i PATH="$PATH" \
			unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --propagation private \
			bash "$SELF" _init "$1"
	) </dev/null >"$LAB_DIR/$1/init.log" 2>&1 &
	await "$1 to start" pid_of "$1"
	in_net "$1" sysctl -qw net.ipv6.conf.{all,default}.accept_dad=0
	in_net "$1" ip link set lo up
}
# When a pid namespace's init dies the kernel kills the rest, and the mounts,
# links and network namespaces go with the last process.
halt() { # HOST
	local pid
	if pid=$(pid_of "$1"); then kill -KILL "$pid"; fi
	await "$1 to exit" gone "$1"
}
_init() {
	[[ $$ == 1 ]] || die "_init is internal"
	local stat
	read -ra stat </proc/self/stat # still the machine's /proc: this is the outer pid
	echo "${stat[0]} ${stat[21]}" >"$LAB_DIR/$1/init"
	hostname "$1"
	await "the network" test -e "$LAB_DIR/$1/wired"
	if [[ $1 == fabric ]]; then fabric_main; else node_main "$1"; fi
	while :; do sleep 3600 & wait $! || :; done # bash reaps orphans
}

daemon() { # CMD...: restarts it when it exits, unless NAME.hold exists in $STATE
	(
		set +e
		while :; do
			while [[ -e $STATE/$1.hold ]]; do sleep 0.2; done
			"$@" >>"$STATE/$1.log" 2>&1 &
			echo $! >"$STATE/$1.pid"; wait $!; rm "$STATE/$1.pid"; sleep 1
		done
	) &
}
state_of() { if [[ $1 == fabric ]]; then echo "$LAB_DIR/fabric"; else echo "$LAB_DIR/$1/root/var/log"; fi; }
stop() { # HOST DAEMON: SIGKILL, by its pid inside that host's pid namespace
	local s pid; s=$(state_of "$1")/$2
	pid=$(cat "$s.pid" 2>/dev/null) || die "$2 is not running on $1"
	touch "$s.hold"
	enter "$1" -p -- bash -c "kill -KILL $pid"
	await "$2 to exit" test ! -e "$s.pid"
}
start() { rm -f "$(state_of "$1")/$2.hold"; }
