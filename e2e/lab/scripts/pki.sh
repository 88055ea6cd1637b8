# shellcheck shell=bash
# The cluster's certificates and kubeconfigs.

newkey() { openssl ecparam -name prime256v1 -genkey -noout -out "$1"; }
identity() { # NAME SUBJECT [SANS]: writes NAME.key, NAME.crt and the kubeconfig NAME.conf
	newkey "$1.key"
	openssl req -x509 -new -key "$1.key" -subj "$2" -CA ca.crt -CAkey ca.key -days 30 -out "$1.crt" \
		-addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
		${3:+-addext "subjectAltName=$3"} 2>/dev/null
	cat >"$1.conf" <<-E
		{"apiVersion": "v1", "kind": "Config", "current-context": "lab",
		 "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
		 "clusters": [{"name": "lab", "cluster": {"server": "https://$API:6443",
		   "certificate-authority-data": "$(base64 -w0 ca.crt)"}}],
		 "users": [{"name": "lab", "user": {"client-certificate-data": "$(base64 -w0 "$1.crt")",
		   "client-key-data": "$(base64 -w0 "$1.key")"}}]}
	E
}
make_pki() (
	umask 077; mkdir "$LAB_DIR/pki"; cd "$LAB_DIR/pki"
	newkey ca.key; openssl req -x509 -new -key ca.key -subj /CN=lab-ca -days 30 -out ca.crt
	newkey sa.key
	openssl rand -hex 16 | tr -d '\n' >token; echo "$(<token),cni,cni,system:masters" >tokens.csv
	identity admin /O=system:masters/CN=admin
	identity apiserver /CN=kube-apiserver "IP:$API,IP:10.96.0.1,DNS:kubernetes,DNS:kubernetes.default.svc"
	identity kube-proxy /CN=system:kube-proxy
	for n in "${NODES[@]}"; do identity "$n" "/O=system:nodes/CN=system:node:$n" "DNS:$n,IP:10.200.0.1${n#node}"; done
)
