# Each platform lists only how it differs from the default.
default:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  netnsDir: /var/run/netns
  mode: owned
gke:
  binDir: /home/kubernetes/bin
k3s:
  binDir: /var/lib/rancher/k3s/data/cni
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
k3d:
  binDir: /bin
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
microk8s:
  binDir: /var/snap/microk8s/current/opt/cni/bin
  confDir: /var/snap/microk8s/current/args/cni-network
minikube:
  netnsDir: /var/run/docker/netns
openshift:
  binDir: /var/lib/cni/bin
  confDir: /etc/cni/multus/net.d
  mode: standalone
  confName: ambient-cni.conf
  provider: multus
