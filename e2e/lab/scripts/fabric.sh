# shellcheck shell=bash
# The fabric: the bridge that joins the nodes, and Kubernetes' control plane.

wire_fabric() {
	in_net fabric ip -batch - <<-E
		link add br0 address 02:00:00:00:00:01 type bridge
		addr add $API/24 dev br0
		addr add fd10:200::1/64 dev br0
		addr add 10.200.0.200/24 dev br0
		addr add 10.200.0.201/24 dev br0
		link set br0 up
	E
	route_pods fabric
	touch "$LAB_DIR/fabric/wired"
}

fabric_main() {
	STATE=$LAB_DIR/fabric
	mount -t proc proc /proc
	cd "$LAB_DIR/pki"
	mkdir "$STATE/etcd"; mount -t tmpfs -o mode=700 tmpfs "$STATE/etcd" # no fsync cost
	daemon etcd --data-dir "$STATE/etcd" --logger zap \
		--listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
		--listen-peer-urls http://127.0.0.1:2380 --initial-advertise-peer-urls http://127.0.0.1:2380 \
		--initial-cluster default=http://127.0.0.1:2380
	daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 \
		--bind-address $API --advertise-address $API --service-cluster-ip-range $SVC4,$SVC6 \
		--tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --client-ca-file ca.crt --token-auth-file tokens.csv \
		--authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
		--service-account-issuer https://kubernetes.default.svc.cluster.local \
		--service-account-key-file sa.key --service-account-signing-key-file sa.key \
		--kubelet-client-certificate admin.crt --kubelet-client-key admin.key \
		--kubelet-certificate-authority ca.crt --kubelet-preferred-address-types InternalIP
	((CONTROLLERS)) || return 0
	await "the API server" test -e "$LAB_DIR/api-ready"
	local ranges=()
	[[ $CNI != flannel ]] || ranges=(--allocate-node-cidrs --cluster-cidr "$PODS")
	# A real one restarts when it loses the API server and its lease. This one would blame the nodes for the outage, and empty every Service.
	daemon kube-controller-manager --kubeconfig admin.conf --leader-elect=false --secure-port 0 "${ranges[@]}" --node-monitor-grace-period 3m \
		--root-ca-file ca.crt --service-account-private-key-file sa.key \
		--flex-volume-plugin-dir "$STATE/flex" --kube-api-qps 200 --kube-api-burst 400
	((${#NODES[@]})) || return 0
	daemon kube-scheduler --kubeconfig admin.conf --leader-elect=false --secure-port 0
	# It has no forwarder. Besides the cluster's names there are two hosts, which are further addresses of the fabric.
	cat >"$STATE/Corefile" <<-E
		cluster.local in-addr.arpa ip6.arpa {
			bind $API
			errors
			kubernetes {
				kubeconfig admin.conf lab
			}
		}
		pay.example ads.example {
			bind $API
			hosts {
				10.200.0.200 pay.example
				10.200.0.201 ads.example
			}
		}
		. {
			bind $API
			template ANY ANY {
				rcode NXDOMAIN
			}
		}
	E
	daemon coredns -conf "$STATE/Corefile"
}
