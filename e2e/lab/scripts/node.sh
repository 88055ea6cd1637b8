# shellcheck shell=bash
# A node: its root, runtime, kubelet and kube-proxy. A kubelet changes
# machine-wide settings and kills what it does not know, so each node has its own
# PID, mount, network and cgroup namespaces, a read-only /proc/sys, and cgroups
# only below the caller's own.

wire_node() { # NODE
	local n=$1 i=${1#node}
	# The address is fixed so that neighbours' caches are right after a reboot.
	in_net fabric ip -batch - <<-E
		link add $n type veth peer name eth0 address 02:00:00:00:00:1$i netns $(pid_of "$n")
		link set $n master br0 up
	E
	in_net "$n" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 \
		net.bridge.bridge-nf-call-ip{,6}tables=1
	# With no default route, a ClusterIP needs a route to get as far as DNAT.
	in_net "$n" ip -batch - <<-E
		addr add 10.200.0.1$i/24 dev eth0
		addr add fd10:200::1$i/64 dev eth0
		link set eth0 up
		route add $SVC4 via $API
		route add $SVC6 via fd10:200::1
	E
	route_pods "$n"
	touch "$LAB_DIR/$n/wired"
}

# The node gets a root of its own (with the machine's /usr, read-only), so no
# path that the kubelet, the runtime or a hostPath volume writes is the machine's.
prepare_node() {
	local n=$1 r=$LAB_DIR/$1/root f
	mkdir -p "$r"/{usr,proc,sys,dev,run,tmp,lab/bin,opt/cni/bin,etc/cni/net.d,var/{log,lib/kubelet}}
	for f in bin sbin lib lib64; do ln -s "usr/$f" "$r/$f"; done
	ln -s /run "$r/var/run"
	for f in alternatives ld.so.cache protocols services; do [[ ! -e /etc/$f ]] || cp -a "/etc/$f" "$r/etc/"; done
	echo root:x:0:0::/:/bin/sh >"$r/etc/passwd"; echo root:x:0: >"$r/etc/group"
	echo "127.0.0.1 localhost" >"$r/etc/hosts"; : >"$r/etc/resolv.conf"
	openssl rand -hex 16 >"$r/etc/machine-id"
	for f in bridge ptp host-local loopback portmap; do cp "$CNI_DIR/$f" "$r/opt/cni/bin/"; done
	cp "$LAB_DIR"/pki/{ca.crt,token,kube-proxy.conf,"$n".{crt,key,conf}} "$r/lab/"

	for f in $RUNTIME $CNI $MULTUS $POLICY; do "${f}_prepare" "$r" "$n"; done
	cat >"$r/lab/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CRI_SOCKET
authentication: {x509: {clientCAFile: /lab/ca.crt}}
tlsCertFile: /lab/$n.crt
tlsPrivateKeyFile: /lab/$n.key
cgroupDriver: cgroupfs
cgroupsPerQOS: true
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: $(</proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
volumePluginDir: /var/lib/kubelet/volumeplugins
maxPods: 250
kubeAPIQPS: 200
kubeAPIBurst: 400
clusterDomain: cluster.local
clusterDNS: [10.96.0.10]
E
	cat >"$r/lab/kube-proxy.yaml" <<E
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: /lab/kube-proxy.conf}
mode: $PROXY_MODE
clusterCIDR: $PODS
nodePortAddresses: [primary]
oomScoreAdj: $(</proc/self/oom_score_adj)
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
E
}
bind_ro() { mount --bind "$1" "$2"; mount -o remount,bind,ro "$2"; }
node_main() {
	local n=$1 i=${1#node} r=$LAB_DIR/$1/root f mnt ctl _
	mount --bind "$r" "$r"
	bind_ro /usr "$r/usr"
	for f in kubelet kube-proxy "${RUNTIME_PROGRAMS[@]}"; do
		: >"$r/lab/bin/$f"; bind_ro "$(command -v "$f")" "$r/lab/bin/$f"
	done
	mount -t tmpfs -o mode=755 tmpfs "$r/run"; mkdir "$r/run/netns"

	mount -t tmpfs -o mode=755 tmpfs "$r/dev" # no disks, no kernel log
	cp -a /dev/{null,zero,full,random,urandom,tty} "$r/dev/"
	mkdir "$r"/dev/{pts,shm}; mount -t devpts -o newinstance,ptmxmode=666 devpts "$r/dev/pts"
	ln -s pts/ptmx "$r/dev/ptmx"; ln -s null "$r/dev/kmsg"; ln -s /proc/self/fd "$r/dev/fd"

	# /proc/sys is read-only but for net/, which belongs to the node's netns. The
	# kubelet insists on six machine-wide values: show it files that hold them.
	mount -t proc proc "$r/proc"
	bind_ro "$r/proc/sys" "$r/proc/sys"
	mount --bind "$r/proc/sys/net" "$r/proc/sys/net"; mount -o remount,bind,rw "$r/proc/sys/net"
	for f in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
		kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
		local fake=$r/lab/sysctl/${f%=*}
		mkdir -p "${fake%/*}"; echo "${f#*=}" >"$fake"; bind_ro "$fake" "$r/proc/sys/${f%=*}"
	done

	# Mounted from inside the cgroup namespace, each hierarchy's root is the node's subtree.
	mount -t sysfs sysfs "$r/sys"; mount -o remount,bind,ro "$r/sys"
	mount -t tmpfs -o mode=755 tmpfs "$r/sys/fs/cgroup"
	while read -r _ mnt ctl; do
		mkdir -p "$r$mnt"
		case $ctl in
		-) mount -t cgroup2 cgroup2 "$r$mnt" ;;
		name=*) mount -t cgroup -o "none,$ctl" cgroup "$r$mnt" ;;
		*) mount -t cgroup -o "$ctl" cgroup "$r$mnt" ;;
		esac
	done <"$LAB_DIR/cgroups"

	cd "$r"; mkdir -p old; pivot_root . old; cd /
	export PATH=/lab/bin:/usr/sbin:/usr/bin; hash -r
	umount -l /old; rmdir /old
	mount --make-rshared / # for mountPropagation; new peer groups, none with the machine

	STATE=/var/log
	daemon runtime
	await "the API server" test -e /lab/go
	daemon kubelet --config /lab/kubelet.yaml --kubeconfig "/lab/$n.conf" --node-ip "10.200.0.1$i,fd10:200::1$i"
	daemon kube-proxy --config /lab/kube-proxy.yaml
	for f in $CNI $MULTUS $POLICY; do "${f}_boot" "$n"; done
}
