# shellcheck shell=bash
# The pod networks. CNI names the primary one, and MULTUS may put Multus in front
# of it. Each has two functions:
#
#   NAME_prepare ROOT NODE   puts its programs and configuration on a node's disk
#   NAME_boot NODE           starts it inside the node, once the API server is up
#
# Their daemons run as the node's own and not as pods, so they need no image.

add_program() { cp "$(type -P "$2")" "$1/lab/bin/"; }              # ROOT NAME
add_plugin() { cp "$(type -P "$2")" "$1/opt/cni/bin/${3:-$2}"; }   # ROOT NAME [AS]
# Like its installer, flannel writes its configuration at every boot.
write_network() { cat >"/etc/cni/net.d/$1.new"; mv "/etc/cni/net.d/$1"{.new,}; } # FILE
PORTMAP='{"type": "portmap", "capabilities": {"portMappings": true}}'

# The daemons look for the API server as a pod would, and act as its administrator.
pod_credentials() {
	local dir=/run/secrets/kubernetes.io/serviceaccount
	mkdir -p $dir; cp /lab/{ca.crt,token} $dir/
	export KUBERNETES_SERVICE_HOST=$API KUBERNETES_SERVICE_PORT=6443
}

bridge_prepare() {
	local i=${2#node}
	cat >"$1/etc/cni/net.d/10-lab.conflist" <<E
{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
            "ranges": [[{"subnet": "10.244.$i.0/24"}], [{"subnet": "fd10:244:0:$i::/64"}]]}},
  $PORTMAP]}
E
}
bridge_boot() { :; }
# The bridge plugin makes no routes between nodes. The other networks use VXLAN,
# and get none, so that a packet cannot go around it.
route_pods() { # HOST
	local n i
	[[ $CNI == bridge ]] || return 0
	for n in "${NODES[@]}"; do
		i=${n#node}; [[ $n != "$1" ]] || continue
		in_net "$1" ip route add "10.244.$i.0/24" via "10.200.0.1$i"
		in_net "$1" ip route add "fd10:244:0:$i::/64" via "fd10:200::1$i"
	done
}

flannel_prepare() {
	add_program "$1" flanneld; add_plugin "$1" flannel
	cat >"$1/lab/flannel.json" <<E
{"Network": "${PODS%,*}", "EnableIPv6": true, "IPv6Network": "${PODS#*,}", "Backend": {"Type": "vxlan"}}
E
}
flannel_boot() {
	pod_credentials
	write_network 10-flannel.conflist <<E
{"cniVersion": "0.3.1", "name": "lab", "plugins": [
  {"type": "flannel", "delegate": {"isDefaultGateway": true, "hairpinMode": true}}, $PORTMAP]}
E
	NODE_NAME=$1 daemon flanneld --kube-subnet-mgr --ip-masq --iface eth0 --net-config-path /lab/flannel.json
}
