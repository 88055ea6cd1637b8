- name: a pod becomes a workload, in the mesh or not
  objects:
  - {Node: n1, labels: {topology.kubernetes.io/region: r, topology.kubernetes.io/zone: z, topology.istio.io/subzone: s}}
  - Pod: a/captured
    annotations: {ambient.istio.io/redirection: enabled}
    spec: {nodeName: n1, serviceAccountName: robot}
    status: {podIP: 10.1.0.1, podIPs: [{ip: 10.1.0.1}, {ip: "fd00::1"}], conditions: [{type: Ready, status: "True"}]}
  - {Pod: a/labelled, labels: {istio.io/dataplane-mode: ambient}, ip: 10.1.0.2}
  - {Pod: a/native, labels: {networking.istio.io/tunnel: http}, ip: 10.1.0.3}
  - {Pod: a/host, spec: {hostNetwork: true}, ip: 10.1.0.4}
  want:
    Kubernetes//Pod/a/captured:
      {name: captured, namespace: a, addresses: [10.1.0.1, "fd00::1"], node: n1, serviceAccount: robot, tunnelProtocol: HBONE,
       nativeTunnel: null, status: null, trustDomain: null, clusterId: Kubernetes, workloadType: POD, workloadName: captured,
       canonicalName: captured, canonicalRevision: latest, locality: {region: r, zone: z, subzone: s}}
    Kubernetes//Pod/a/labelled: {tunnelProtocol: null, locality: null}
    Kubernetes//Pod/a/native: {tunnelProtocol: HBONE, nativeTunnel: true}
    Kubernetes//Pod/a/host: {networkMode: HOST_NETWORK}

- name: only a ready pod is healthy, and only a live one exists
  objects:
  - {Pod: a/starting, status: {podIP: 10.1.0.1, conditions: [{type: Ready, status: "False"}]}}
  - {Pod: a/leaving, deletionTimestamp: "2030-01-01T00:00:00Z", spec: {nodeName: n1}, ip: 10.1.0.2}
  - {Pod: a/pending}
  - {Pod: a/done, status: {podIP: 10.1.0.3, phase: Succeeded}}
  - {Pod: a/failed, status: {podIP: 10.1.0.4, phase: Failed}}
  want:
    Kubernetes//Pod/a/starting: {status: UNHEALTHY}
    Kubernetes//Pod/a/leaving: {status: UNHEALTHY}
    Kubernetes//Pod/a/pending: null
    Kubernetes//Pod/a/done: null
    Kubernetes//Pod/a/failed: null

- name: telemetry names come from labels, else from the owner
  objects:
  - {Pod: a/deployed, ip: 10.1.0.1, generateName: g-, labels: {pod-template-hash: abc},
     ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web-abc, uid: u, controller: true}]}
  - {Pod: a/rolled, ip: 10.1.0.2, generateName: g-, labels: {rollouts-pod-template-hash: abc},
     ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: roll-abc, uid: u, controller: true}]}
  - {Pod: a/scheduled, ip: 10.1.0.3, generateName: g-, ownerReferences: [{apiVersion: batch/v1, kind: Job, name: nightly-28000000, uid: u, controller: true}]}
  - {Pod: a/job, ip: 10.1.0.4, generateName: g-, ownerReferences: [{apiVersion: batch/v1, kind: Job, name: once-123, uid: u, controller: true}]}
  - {Pod: a/config, ip: 10.1.0.5, generateName: g-, labels: {deploymentconfig: dc},
     ownerReferences: [{apiVersion: v1, kind: ReplicationController, name: dc-1, uid: u, controller: true}]}
  - {Pod: a/adopted, ip: 10.1.0.6, ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: set, uid: u, controller: true}]}
  - {Pod: a/short, ip: 10.1.0.7, labels: {service.istio.io/workload-name: w, app: c, version: v3}}
  - {Pod: a/long, ip: 10.1.0.8, labels: {app: c, app.kubernetes.io/name: b, version: v3, app.kubernetes.io/version: v2}}
  - {Pod: a/own, ip: 10.1.0.9, labels: {app.kubernetes.io/name: b, service.istio.io/canonical-name: a, version: v3, service.istio.io/canonical-revision: v1}}
  want:
    Kubernetes//Pod/a/deployed: {workloadName: web, canonicalName: web}
    Kubernetes//Pod/a/rolled: {workloadName: roll}
    Kubernetes//Pod/a/scheduled: {workloadName: nightly}
    Kubernetes//Pod/a/job: {workloadName: once-123}
    Kubernetes//Pod/a/config: {workloadName: dc}
    Kubernetes//Pod/a/adopted: {workloadName: adopted}
    Kubernetes//Pod/a/short: {workloadName: w, canonicalName: c, canonicalRevision: v3}
    Kubernetes//Pod/a/long: {canonicalName: b, canonicalRevision: v2}
    Kubernetes//Pod/a/own: {canonicalName: a, canonicalRevision: v1}

- name: a named target port is a TCP port of a container that stays
  objects:
  - Pod: a/p
    labels: {app: x}
    ip: 10.1.0.1
    spec:
      containers: [{ports: [{name: web, containerPort: 8080}, {name: udp, containerPort: 53, protocol: UDP}]}]
      initContainers:
      - {restartPolicy: Always, ports: [{name: side, containerPort: 9000}]}
      - {ports: [{name: init, containerPort: 9001}]}
  - {Pod: b/elsewhere, labels: {app: x}, ip: 10.1.0.2}
  - Service: a/s
    spec:
      selector: {app: x}
      ports:
      - {name: p1, port: 1, targetPort: web}
      - {name: p2, port: 2, targetPort: side}
      - {name: p3, port: 3, targetPort: init}
      - {name: p4, port: 4, targetPort: udp}
      - {name: web, port: 5, targetPort: 55}
  - {Service: a/narrower, spec: {selector: {app: x, tier: db}, ports: [{port: 1}]}}
  - {Service: a/unselective, spec: {ports: [{port: 1}]}}
  - ServiceEntry: a/e
    spec: {hosts: [e.example.com], resolution: STATIC, workloadSelector: {labels: {app: x}}, ports: [{name: web, number: 80}, {name: other, number: 81}]}
  want:
    Kubernetes//Pod/a/p:
      services:
        a/s.a.svc.cluster.local: {ports: [{servicePort: 1, targetPort: 8080}, {servicePort: 2, targetPort: 9000}, {servicePort: 5, targetPort: 55}]}
        a/e.example.com: {ports: [{servicePort: 80, targetPort: 8080}, {servicePort: 81, targetPort: 81}]}
    Kubernetes//Pod/b/elsewhere: {services: null}

- name: the mesh configuration sets the trust domain, the root namespace and what is seen
  meshConfig: &mesh |
    trustDomain: example.org
    rootNamespace: root
    discoverySelectors: [{matchExpressions: [{key: hidden, operator: DoesNotExist}]}]
    serviceEntryVisibility:
      defaultVisibility: PUBLIC
      policies:
      - {visibility: NAMESPACE, matchingRules: [{namespaceSelector: {matchLabels: {entries: private}}}]}
      - {visibility: NONE, matchingRules: [{namespaceSelector: {matchLabels: {entries: none}}}]}
  objects:
  - {Namespace: b, labels: {hidden: "true"}}
  - {Pod: a/p, ip: 10.1.0.1}
  - {Pod: b/p, ip: 10.1.0.2}
  - {Service: b/s, spec: {ports: [{port: 1}]}}
  - {AuthorizationPolicy: root/p, spec: {}}
  - {AuthorizationPolicy: istio-system/p, spec: {}}
  - {AuthorizationPolicy: b/p, spec: {}}
  - {PeerAuthentication: root/p, spec: {mtls: {mode: STRICT}}}
  want:
    Kubernetes//Pod/a/p: {trustDomain: example.org, authorizationPolicies: [root/istio_converted_static_strict]}
    Kubernetes//Pod/b/p: null
    b/s.b.svc.cluster.local: null
    root/p: {scope: null}
    istio-system/p: {scope: NAMESPACE}
    b/p: null

- name: an entry's namespace decides who sees it
  meshConfig: *mesh
  objects:
  - {Namespace: a, labels: {entries: private}}
  - {Namespace: b, labels: {entries: none}}
  - Gateway: c/w
    spec: {gatewayClassName: any, listeners: [{name: l, port: 15008, protocol: HBONE, allowedRoutes: {namespaces: {from: All}}}]}
    status: {addresses: [{type: IPAddress, value: 10.2.0.1}]}
  - {ServiceEntry: a/e, labels: &far {istio.io/use-waypoint: w, istio.io/use-waypoint-namespace: c}, spec: &spec {hosts: [e.example.com], resolution: DNS}}
  - {ServiceEntry: b/e, spec: *spec}
  - {ServiceEntry: c/e, labels: *far, newer: true, spec: *spec}
  want:
    a/e.example.com: {visibility: NAMESPACE, canonical: null, waypoint: null}
    b/e.example.com: null
    c/e.example.com: {visibility: null, canonical: true, waypoint: {address: {address: 10.2.0.1}, hboneMtlsPort: 15008}}
    Kubernetes/networking.istio.io/ServiceEntry/b/e/e.example.com: null
  problems: {ServiceEntry a/e: cannot use waypoint c/w, ServiceEntry b/e: NONE}
