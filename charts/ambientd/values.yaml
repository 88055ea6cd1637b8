# Which parts to install. Each part's `enabled` overrules it.
#   full       agent, proxy and control
#   agent      the agent in place of istio-cni, beside ztunnel and istiod
#   proxy      the proxy in place of ztunnel, beside istio-cni and istiod
#   dataplane  agent and proxy, under istiod
#   cleanup    none of them: a job on each node that removes what an agent left there
preset: full

# Where the nodes keep CNI files: default, gke, k3s, k3d, microk8s, minikube or openshift.
platform: default

image:
  # `make image` builds it. No public registry has it.
  repository: localhost/ambientd
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

logLevel: info
# text or json
logFormat: text

clusterID: Kubernetes
clusterDomain: cluster.local
trustDomain: cluster.local
# The control plane's revision. The proxy connects to istiod-REVISION, or control
# ignores Istio's objects of other revisions. It takes no pod out of the mesh.
revision: ""
# Where istiod and ztunnel run, if they do.
istioNamespace: istio-system

# Definitions of Istio's kinds, such as AuthorizationPolicy. They are never deleted.
#   auto    with control, create those that the cluster lacks, and update them; `helm template` renders none
#   always  render all of them, for GitOps tools on a cluster that has no Istio
#   never
crds: auto

# A NetworkPolicy each for the proxy and control, for namespaces that deny by default.
networkPolicy: false
# A ResourceQuota that admits critical pods outside kube-system. Unset: on for gke.
resourceQuota: null

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # Labels for all three, such as the one by which your Prometheus selects them.
  labels: {}

agent:
  enabled: null
  # Each entry has a podSelector and a namespaceSelector. Unset: the label istio.io/dataplane-mode=ambient.
  selectors: null
  # Enrol every pod that is not excluded, cluster DNS, or labelled istio.io/dataplane-mode=none.
  enrollByDefault: false
  # Ignore what pods write to leave the mesh or to exclude traffic from it, except in namespaces
  # labelled ambient.istio.io/exclusions=allow.
  forbidExclusions: false
  # Enrol only pods whose label istio.io/rev, or else their namespace's, has this value.
  revision: ""
  # Pods here start without the agent. The release's namespace and istioNamespace are always added.
  excludeNamespaces: [kube-system]
  # nftables, ebpf, or auto for eBPF where it works. eBPF costs less for each packet, and has
  # limits that docs/capture.md#backends lists.
  backend: nftables
  dnsCapture: true
  ipv6: true
  # Reset the connections that a running pod opened before it was enrolled.
  resetExistingConnections: false
  # What to do with a pod whose capture is wrong: repair, delete, label or off.
  repairMode: repair
  # A taint to lift from a node once it can enrol pods, such as cni.istio.io/not-ready.
  # Setting it lets the agent patch nodes.
  taint: ""
  readyNeedsProxy: false
  # unenroll takes pods out of the mesh. keep leaves the node as it is, for istio-cni to take over.
  onUninstall: unenroll
  # Health and metrics, on the node's own addresses.
  port: 15024
  # Empty settings come from the platform.
  cni:
    binDir: ""
    confDir: ""
    netnsDir: ""
    # owned, chained or standalone
    mode: ""
    # The primary CNI's file, or in standalone mode the file to write.
    confName: ""
    # multus also creates the NetworkAttachmentDefinition default/ambient-cni.
    provider: ""
  env: {}
  args: []
  resources:
    requests: {cpu: 50m, memory: 48Mi}
  priorityClassName: system-node-critical
  nodeSelector: {}
  # Fargate's nodes and virtual kubelets are always left out.
  affinity: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  seccompProfile: {type: RuntimeDefault}
  # Empty: the type spc_t, which may write the node's directories.
  seLinuxOptions: {}
  terminationGracePeriodSeconds: 30
  # The old agent always serves until the new one runs. Either number says how many nodes
  # change at a time, and maxUnavailable counts if both are set.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

proxy:
  enabled: null
  # Of the DaemonSet and its account. Empty: ambientd-proxy with control, and
  # otherwise ztunnel, which is what istiod trusts and istioctl looks for.
  name: ""
  # host:port. Empty: control, or istiod without it.
  xdsAddress: ""
  caAddress: ""
  network: ""
  env: {}
  args: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 200m, memory: 128Mi}
  priorityClassName: system-node-critical
  nodeSelector: {}
  # Fargate's nodes and virtual kubelets are always left out.
  affinity: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  seccompProfile: {type: RuntimeDefault}
  # Empty: the type spc_t, which may write the node's directories.
  seLinuxOptions: {}
  terminationGracePeriodSeconds: 30
  # The new proxy must start beside the old one to take over its connections.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

control:
  enabled: null
  replicas: 2
  # Where mesh-wide policies live. Empty: the release's namespace.
  rootNamespace: ""
  # When a tunnel goes to the application's own port, for the CNI to judge: "always" for a CNI's own
  # kinds of policy, or "never". Empty: where a NetworkPolicy names ports.
  appPortTunnels: ""
  # Istio's defaultServiceExportTo, discoverySelectors, rootNamespace,
  # serviceEntryVisibility and trustDomain. Any other key is refused.
  meshConfig: {}
  # More NAMESPACE/ACCOUNT names that may ask for the certificates of their node's pods.
  trustedNodeAccounts: []
  # More names or addresses for control's own certificate, such as the one that VMs dial.
  serverNames: []
  certTTL: 24h
  # A Secret with your own CA, used if it exists.
  caSecret: cacerts
  # Have certificates signed through the Kubernetes CertificateSigningRequest API.
  signer:
    name: ""
    # A ConfigMap whose key root-cert.pem holds the signer's roots.
    rootsConfigMap: ""
    # Let control approve its own requests.
    approve: false
  service:
    type: ClusterIP
    annotations: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  env: {}
  args: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  affinity: {}
  tolerations: []
  podLabels: {}
  podAnnotations: {}
  seccompProfile: {type: RuntimeDefault}
  seLinuxOptions: {}
  terminationGracePeriodSeconds: 30
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

# For the preset "cleanup". Its jobs use the agent's settings.
cleanup:
  # Empty: every Linux node.
  nodes: []
  # Leave the pods in the mesh, to an istio-cni that is already running.
  handBack: false
