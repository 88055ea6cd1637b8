# shellcheck shell=bash
# The pod networks. CNI names the primary one, MULTUS may put Multus in front of
# it, and POLICY may add an enforcer of NetworkPolicy. Each has two functions:
#
#   NAME_prepare ROOT NODE   puts its programs and configuration on a node's disk
#   NAME_boot NODE           starts it inside the node, once the API server is up
#
# Their daemons run as the node's own and not as pods, so they need no image.

add_program() { cp "$(type -P "$2")" "$1/lab/bin/"; }              # ROOT NAME
add_plugin() { cp "$(type -P "$2")" "$1/opt/cni/bin/${3:-$2}"; }   # ROOT NAME [AS]
# Like their installers, flannel and Calico write their configuration at every boot.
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
	[[ $CNI == bridge ]] || { route_api_server "$1"; return; }
	for n in "${NODES[@]}"; do
		i=${n#node}; [[ $n != "$1" ]] || continue
		in_net "$1" ip route add "10.244.$i.0/24" via "10.200.0.1$i"
		in_net "$1" ip route add "fd10:244:0:$i::/64" via "fd10:200::1$i"
	done
}
# The API server dials pods. It enters the VXLAN at the first node, and under that
# node's address, so that the answers come back the same way.
route_api_server() { # HOST
	case $1 in
	fabric)
		in_net fabric ip route add "${PODS%,*}" via 10.200.0.11
		in_net fabric ip route add "${PODS#*,}" via fd10:200::11
		;;
	node1)
		in_net node1 nft -f - <<E
table inet lab {
	chain api_server {
		type nat hook postrouting priority 90
		ip saddr $API ip daddr ${PODS%,*} meta oifkind "vxlan" masquerade
		ip6 saddr fd10:200::1 ip6 daddr ${PODS#*,} meta oifkind "vxlan" masquerade
	}
}
E
		;;
	esac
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

calico_prepare() {
	add_program "$1" calico-node; add_plugin "$1" calico; add_plugin "$1" calico calico-ipam
	cp "$LAB_DIR/pki/admin.conf" "$1/lab/"
	mkdir "$1/var/lib/calico"
}
calico_boot() {
	pod_credentials
	mkdir /run/calico
	# A pod's gateway is this address, and the node answers ARP for it only if it has a route there.
	ip route add 169.254.1.1 dev eth0
	write_network 10-calico.conflist <<E
{"cniVersion": "0.3.1", "name": "lab", "plugins": [
  {"type": "calico", "datastore_type": "kubernetes", "nodename": "$1", "policy": {"type": "k8s"},
   "kubernetes": {"kubeconfig": "/lab/admin.conf"}, "ipam": {"type": "calico-ipam", "assign_ipv6": "true"}},
  $PORTMAP]}
E
	daemon felix "$1"
}
felix() { # NODE
	local i=${1#node}
	export DATASTORE_TYPE=kubernetes WAIT_FOR_DATASTORE=true NODENAME=$1 CALICO_NETWORKING_BACKEND=vxlan \
		IP=10.200.0.1$i/24 CALICO_IPV4POOL_CIDR=${PODS%,*} CALICO_IPV4POOL_IPIP=Never CALICO_IPV4POOL_VXLAN=Always \
		IP6=fd10:200::1$i/64 CALICO_IPV6POOL_CIDR=${PODS#*,} CALICO_IPV6POOL_VXLAN=Always CALICO_IPV6POOL_NAT_OUTGOING=true \
		FELIX_DEFAULTENDPOINTTOHOSTACTION=ACCEPT FELIX_XDPENABLED=false FELIX_LOGSEVERITYSYS=none FELIX_LOGFILEPATH=none
	# Nothing may call Calico's makers or a cloud's metadata service.
	export FELIX_USAGEREPORTINGENABLED=false FELIX_AWSSRCDSTCHECK=DoNothing FELIX_METADATAADDR=none AWS_EC2_METADATA_DISABLED=true
	# A new node has no eBPF state to remove, and a Felix built without cgo cannot look for it.
	export FELIX_DebugSkipCTLBCleanup=true
	calico-node -startup && calico-node -allocate-tunnel-addrs -allocate-tunnel-addrs-run-once && exec calico-node -felix
}

kube-router_prepare() { add_program "$1" kube-router; }
kube-router_boot() {
	pod_credentials
	# Only its firewall runs. Its router would ask a cloud's metadata service about the node.
	AWS_EC2_METADATA_DISABLED=true daemon kube-router --hostname-override "$1" --run-firewall \
		--run-router=false --run-service-proxy=false --enable-cni=false --disable-source-dest-check=false \
		--enable-ipv6 --service-cluster-ip-range "$SVC4,$SVC6"
}

# Both forms of Multus take the first other file of the directory as the pods' network.
multus-thick_prepare() {
	add_program "$1" multus-daemon; add_plugin "$1" multus-shim
	cat >"$1/lab/multus.json" <<E
{"cniVersion": "0.3.1", "multusConfigFile": "auto", "multusAutoconfigDir": "/etc/cni/net.d",
 "cniConfigDir": "/etc/cni/net.d", "socketDir": "/run/multus/", "logLevel": "verbose", "logToStderr": true}
E
}
multus-thick_boot() {
	pod_credentials
	MULTUS_NODE_NAME=$1 daemon multus multus-daemon -config /lab/multus.json
}

multus-thin_prepare() { add_program "$1" thin_entrypoint; add_plugin "$1" multus; }
multus-thin_boot() {
	pod_credentials
	daemon multus thin_entrypoint --skip-multus-binary-copy --multus-bin-file /opt/cni/bin/multus --cni-bin-dir /opt/cni/bin \
		--cni-conf-dir /etc/cni/net.d --multus-autoconfig-dir /etc/cni/net.d --multus-cni-conf-dir /etc/cni/multus/net.d
}
multus() { exec "$@"; } # gives both daemons one name
