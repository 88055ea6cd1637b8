#!/usr/bin/env bash
# A real Kubernetes cluster made of Linux namespaces. The Go package one level up
# copies these scripts into the cluster's state directory and runs them there.
#
#   lab.sh kubectl ARGS... | helm ARGS...
#   lab.sh run CMD...               CMD in the fabric's network, KUBECONFIG set
#   lab.sh node NODE CMD...         CMD inside node1 or node2
#   lab.sh stop|start HOST DAEMON   e.g. "stop fabric kube-apiserver"
#   lab.sh poweroff|poweron NODE
#   lab.sh down                     ends everything, deletes the state directory
set -euo pipefail

SELF=$(readlink -f "${BASH_SOURCE[0]}")
LAB_DIR=${SELF%/*}
# shellcheck source=/dev/null
source "$LAB_DIR/settings" # PATH, NODES, CONTROLLERS, PROXY_MODE, CNI_DIR, RUNTIME, CNI, MULTUS, POLICY
API=10.200.0.1
PODS=10.244.0.0/16,fd10:244::/48
SVC4=10.96.0.0/16 SVC6=fd10:96::/112
for part in pki host fabric node runtime cni; do
	# shellcheck source=/dev/null
	source "$LAB_DIR/$part.sh"
done

die() { echo "lab: $*" >&2; exit 1; }
await() { # WHAT CMD...
	local end=$((SECONDS + 300)) what=$1; shift
	until "$@" >/dev/null 2>&1; do
		((SECONDS < end)) || die "timed out waiting for $what"
		sleep 0.2
	done
}
run() { # replaces this process, so that a caller's signal reaches CMD
	local pid; pid=$(pid_of fabric) || die "the cluster is not up"
	exec nsenter -t "$pid" -n -- env -u HTTPS_PROXY -u https_proxy -u HTTP_PROXY -u http_proxy \
		KUBECONFIG="$LAB_DIR/pki/admin.conf" KUBECACHEDIR="$LAB_DIR/cache" \
		HELM_CACHE_HOME="$LAB_DIR/cache" HELM_CONFIG_HOME="$LAB_DIR/cache" "$@"
}

up() {
	local n
	make_pki
	((${#NODES[@]} == 0)) || make_cgroups
	spawn fabric; wire_fabric
	for n in "${NODES[@]}"; do prepare_node "$n"; poweron "$n"; done
}
poweron() {
	spawn "$1"; wire_node "$1"
	await "$1 to boot" test -e "/proc/$(pid_of "$1")/root/lab/bin/runc" -a ! -e "/proc/$(pid_of "$1")/root/old"
}
poweroff() {
	halt "$1"
	await "the cgroups to empty" remove_cgroups "$1"
	in_net fabric ip link del "$1" 2>/dev/null || : # it goes with its peer, but not at once
}
down() {
	local h
	for h in "${NODES[@]}" fabric; do halt "$h"; done
	await "the cgroups to empty" remove_cgroups
	rm -rf --one-file-system "$LAB_DIR"
}
# The process that started the cluster holds the other end of stdin, so the
# cluster goes down however that process ends.
guard() { cat >/dev/null; [[ ! -e $SELF ]] || down; }

cmd=${1:-}; (($# == 0)) || shift
case $cmd in
up | down | guard | run | stop | start | poweron | poweroff | load | pid_of | _init) "$cmd" "$@" ;;
kubectl | helm) run "$cmd" "$@" ;;
node) in_node "$@" ;;
*) sed -n '2,10s/^# \?//p' "$SELF" >&2; exit 2 ;;
esac
