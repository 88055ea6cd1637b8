- name: an object uses its own waypoint, else its namespace's, if that one suits
  objects:
  - {Namespace: a, labels: {istio.io/use-waypoint: services, istio.io/ingress-use-waypoint: "true"}}
  - {GatewayClass: for-all, labels: {istio.io/waypoint-for: all}, spec: {controllerName: example.com/c}}
  - Gateway: a/services
    spec: &plain {gatewayClassName: any, listeners: &listeners [{name: l, port: 15008, protocol: HBONE}]}
    status: {addresses: [{type: IPAddress, value: 10.2.0.1}, {type: Hostname, value: w.example.com}]}
  - {Gateway: a/all, spec: {gatewayClassName: for-all, listeners: *listeners}, status: &at2 {addresses: [{type: IPAddress, value: 10.2.0.2}]}}
  - {Gateway: a/workloads, labels: {istio.io/waypoint-for: workload}, spec: {gatewayClassName: for-all, listeners: *listeners}, status: *at2}
  - {Gateway: a/pending, spec: *plain}
  - {Service: a/inherits, spec: &ports {ports: [{port: 1}]}}
  - {Service: a/own, labels: &all {istio.io/use-waypoint: all}, spec: *ports}
  - {Service: a/none, labels: {istio.io/use-waypoint: none}, spec: *ports}
  - {Service: a/early, labels: {istio.io/use-waypoint: pending}, spec: *ports}
  - {Service: a/unsuited, labels: {istio.io/use-waypoint: workloads}, spec: *ports}
  - {Service: a/waypoint, labels: {gateway.istio.io/managed: istio.io-mesh-controller}, spec: *ports}
  - {Pod: a/inherits, ip: 10.1.0.1}
  - {Pod: a/own, labels: *all, ip: 10.1.0.2}
  - {Pod: a/waypoint, labels: {istio.io/use-waypoint: all, gateway.networking.k8s.io/gateway-name: services}, ip: 10.1.0.3}
  - {WorkloadEntry: a/vm, spec: {address: 10.4.0.1, labels: *all}}
  - {ServiceEntry: a/static, spec: {hosts: [e.example.com], resolution: STATIC, endpoints: [{address: 10.4.0.2, labels: *all}]}}
  - {ServiceEntry: a/dns, labels: *all, spec: {hosts: [d.example.com], resolution: DNS}}
  want:
    a/inherits.a.svc.cluster.local: &named {waypoint: {hostname: {namespace: a, hostname: w.example.com}, hboneMtlsPort: 15008}, ingressUseWaypoint: true}
    a/e.example.com: *named
    a/own.a.svc.cluster.local: &via2 {waypoint: {address: {address: 10.2.0.2}, hboneMtlsPort: 15008}}
    a/none.a.svc.cluster.local: &direct {waypoint: null}
    a/early.a.svc.cluster.local: *direct
    a/unsuited.a.svc.cluster.local: *direct
    a/waypoint.a.svc.cluster.local: *direct
    Kubernetes//Pod/a/inherits: *direct
    Kubernetes//Pod/a/own: *via2
    Kubernetes//Pod/a/waypoint: *direct
    Kubernetes/networking.istio.io/WorkloadEntry/a/vm: *via2
    Kubernetes/networking.istio.io/ServiceEntry/a/static/10.4.0.2: *via2
    Kubernetes/networking.istio.io/ServiceEntry/a/dns/d.example.com: *direct
  problems: {Service a/early: has no address, Service a/unsuited: is for workload traffic}

- name: the bound listener decides which namespaces may use a waypoint
  objects:
  - {Namespace: b, labels: {team: red}}
  - {GatewayClass: sandwich, annotations: {ambient.istio.io/waypoint-inbound-binding: PROXY}, spec: {controllerName: example.com/c}}
  - {Gateway: a/same, spec: *plain, status: *at2}
  - Gateway: a/by-protocol
    spec:
      gatewayClassName: sandwich
      listeners:
      - {name: l, port: 15008, protocol: HBONE, allowedRoutes: {namespaces: {from: All}}}
      - {name: p, port: 15088, protocol: istio.io/PROXY, allowedRoutes: {namespaces: {from: Selector, selector: {matchLabels: {team: red}}}}}
    status: *at2
  - Gateway: a/by-port
    annotations: {ambient.istio.io/waypoint-inbound-binding: PROXY/9000}
    spec: {gatewayClassName: sandwich, listeners: [{name: l, port: 15008, protocol: HBONE}, {name: p, port: 9000, protocol: TCP, allowedRoutes: {namespaces: {from: All}}}]}
    status: *at2
  - {Pod: a/by-port, labels: {gateway.networking.k8s.io/gateway-name: by-port}, ip: 10.1.0.1}
  - {Pod: a/by-protocol, labels: {gateway.networking.k8s.io/gateway-name: by-protocol}, ip: 10.1.0.2}
  - {Service: b/same, labels: {istio.io/use-waypoint: same, istio.io/use-waypoint-namespace: a}, spec: *ports}
  - {Service: b/selected, labels: &selective {istio.io/use-waypoint: by-protocol, istio.io/use-waypoint-namespace: a}, spec: *ports}
  - {Service: c/unselected, labels: *selective, spec: *ports}
  - {Service: c/open, labels: {istio.io/use-waypoint: by-port, istio.io/use-waypoint-namespace: a}, spec: *ports}
  want:
    Kubernetes//Pod/a/by-port: {applicationTunnel: {protocol: PROXY, port: 9000}}
    Kubernetes//Pod/a/by-protocol: {applicationTunnel: {protocol: PROXY}}
    b/same.b.svc.cluster.local: *direct
    b/selected.b.svc.cluster.local: *via2
    c/unselected.c.svc.cluster.local: *direct
    c/open.c.svc.cluster.local: *via2
  problems: {Service b/same: do not admit namespace b, Service c/unselected: do not admit namespace c}

- name: a canary takes its share, and an invalid one leaves the primary
  objects:
  - {Namespace: a, labels: {istio.io/use-waypoint: old, istio.io/use-waypoint-canary: new}, annotations: {istio.io/use-waypoint-canary-weight: "30"}}
  - {Gateway: a/old, spec: *plain, status: *at2}
  - {Gateway: a/new, spec: *plain, status: {addresses: [{type: IPAddress, value: 10.2.0.3}]}}
  - {Service: a/inherits, spec: *ports}
  - {Service: a/own-primary, labels: {istio.io/use-waypoint: old}, spec: *ports}
  - {Service: a/own-both, labels: {istio.io/use-waypoint: old, istio.io/use-waypoint-canary: new}, spec: *ports}
  - {Service: a/heavy, annotations: {istio.io/use-waypoint-canary-weight: "101"}, spec: *ports}
  - {Service: a/missing, labels: {istio.io/use-waypoint-canary: new, istio.io/use-waypoint-canary-namespace: b}, spec: *ports}
  - {Service: a/same, labels: {istio.io/use-waypoint-canary: old}, spec: *ports}
  want:
    a/inherits.a.svc.cluster.local:
      waypoint: &old {address: {address: 10.2.0.2}, hboneMtlsPort: 15008}
      weightedWaypoints: [{destination: *old, weight: 70}, {destination: &new {address: {address: 10.2.0.3}, hboneMtlsPort: 15008}, weight: 30}]
    a/own-primary.a.svc.cluster.local: &primary {waypoint: *old, weightedWaypoints: null}
    a/own-both.a.svc.cluster.local: {weightedWaypoints: [{destination: *old, weight: 100}, {destination: *new}]}
    a/heavy.a.svc.cluster.local: *primary
    a/missing.a.svc.cluster.local: *primary
    a/same.a.svc.cluster.local: *primary
  problems: {Service a/heavy: from 0 to 100, Service a/missing: no canary, Service a/same: is the primary}

- name: another network is reached through its gateway
  objects:
  - {Namespace: istio-system, labels: {topology.istio.io/network: east}}
  - {Gateway: a/west, labels: {topology.istio.io/network: west}, spec: &remote {gatewayClassName: istio-remote, listeners: [{name: l, port: 15009, protocol: HBONE}]}, status: *at2}
  - Gateway: a/north
    labels: {topology.istio.io/network: north}
    annotations: {gateway.istio.io/service-account: edge}
    spec: *remote
    status: {addresses: [{type: Hostname, value: north.example.com}]}
  - {Gateway: a/other-class, labels: {topology.istio.io/network: south}, spec: *plain, status: *at2}
  - {WorkloadEntry: a/west, spec: {network: west}}
  - {WorkloadEntry: a/north, spec: {address: 10.4.0.1, network: north}}
  - {Pod: a/p, ip: 10.1.0.1}
  - {Service: a/s, spec: {clusterIP: 10.96.0.51, ports: [{port: 1}]}}
  want:
    NetworkGateway/west/10.2.0.2/15009: {addresses: [10.2.0.2], network: west, namespace: a, serviceAccount: west-istio-remote}
    NetworkGateway/north/north.example.com/15009: {hostname: north.example.com, serviceAccount: edge}
    NetworkGateway/south/10.2.0.2/15008: null
    Kubernetes/networking.istio.io/WorkloadEntry/a/west: {networkGateway: {address: {network: west, address: 10.2.0.2}, hboneMtlsPort: 15009}}
    Kubernetes/networking.istio.io/WorkloadEntry/a/north: {networkGateway: {hostname: {namespace: a, hostname: north.example.com}, hboneMtlsPort: 15009}}
    Kubernetes//Pod/a/p: {network: east, networkGateway: null}
    a/s.a.svc.cluster.local: {addresses: [{network: east, address: 10.96.0.51}]}

- name: workloads can admit their waypoint automatically
  autoAllowWaypoints: true
  dryRunPolicies: true
  objects:
  - {Gateway: a/w, labels: {istio.io/waypoint-for: all}, spec: *plain, status: *at2}
  - {Pod: a/waypoint, labels: {gateway.networking.k8s.io/gateway-name: w}, spec: {serviceAccountName: robot}, ip: 10.1.0.1}
  - {Pod: a/direct, labels: &w {istio.io/use-waypoint: w}, ip: 10.1.0.2}
  - {Pod: a/backend, labels: {app: x}, ip: 10.1.0.3}
  - {Pod: a/apart, ip: 10.1.0.4}
  - {Service: a/s, labels: *w, spec: {selector: {app: x}, ports: [{port: 1}]}}
  want:
    a/istio_allow_waypoint_a_w: {scope: WORKLOAD_SELECTOR, action: null, groups: [{rules: [{matches: [{principals: [{exact: cluster.local/ns/a/sa/robot}]}]}]}]}
    Kubernetes//Pod/a/direct: &admits {authorizationPolicies: [a/istio_allow_waypoint_a_w]}
    Kubernetes//Pod/a/backend: *admits
    Kubernetes//Pod/a/apart: {authorizationPolicies: null}
