- name: a Service has its cluster IPs and ports
  objects:
  - Service: a/web
    spec:
      clusterIP: 10.96.0.50
      ipFamilies: [IPv4]
      externalIPs: [192.0.2.1]
      sessionAffinity: ClientIP
      ports:
      - {name: http-api, port: 80, targetPort: 8080}
      - {name: grpc, port: 81, targetPort: named}
      - {name: grpc-web, port: 82, targetPort: 82}
      - {name: tcp, port: 83, targetPort: 83, appProtocol: kubernetes.io/h2c}
      - {name: https, port: 84, targetPort: 84}
      - {name: db, port: 3306, targetPort: 3306}
      - {name: mongo, port: 27017, targetPort: 27017}
  - {Service: a/headless, spec: {clusterIP: None, ipFamilies: [IPv4, IPv6], ipFamilyPolicy: RequireDualStack}}
  - {Service: a/six, spec: {clusterIP: None, ipFamilies: [IPv6], ipFamilyPolicy: SingleStack}}
  - {Service: a/alias, spec: {type: ExternalName, externalName: example.com}}
  want:
    a/web.a.svc.cluster.local:
      {name: web, hostname: web.a.svc.cluster.local, addresses: [{address: 10.96.0.50}], canonical: true, ipFamilies: IPV4_ONLY, loadBalancing: null,
       ports: [{servicePort: 80, targetPort: 8080, appProtocol: HTTP11}, {servicePort: 81, appProtocol: GRPC}, {servicePort: 82, targetPort: 82},
               {servicePort: 83, targetPort: 83, appProtocol: HTTP2}, {servicePort: 84, targetPort: 84, appProtocol: TLS},
               {servicePort: 3306, targetPort: 3306, appProtocol: TCP}, {servicePort: 27017, targetPort: 27017}]}
    a/headless.a.svc.cluster.local: {addresses: null, ipFamilies: DUAL}
    a/six.a.svc.cluster.local: {ipFamilies: IPV6_ONLY}
    a/alias.a.svc.cluster.local: null

- name: a UDP port opens no way for TCP
  objects:
  - {Service: a/dns, spec: {ports: [{name: t, port: 53, targetPort: 53}, {name: u, port: 54, targetPort: 54, protocol: UDP}]}}
  want:
    a/dns.a.svc.cluster.local: {ports: [{servicePort: 53, targetPort: 53, appProtocol: TCP}]}
  differs: [a/dns.a.svc.cluster.local]

- name: traffic policy beats distribution, which beats annotations
  objects:
  - {Namespace: a, annotations: {networking.istio.io/traffic-distribution: prefersamenode}}
  - {Service: a/local, spec: {ports: &ports [{port: 1}], internalTrafficPolicy: Local, trafficDistribution: PreferClose, publishNotReadyAddresses: true}}
  - {Service: a/close, spec: {ports: *ports, trafficDistribution: PreferClose}}
  - {Service: a/zone, annotations: {networking.istio.io/traffic-distribution: PREFERSAMEZONE}, spec: {ports: *ports}}
  - {Service: a/inherits, spec: {ports: *ports}}
  - {Service: a/unknown, annotations: {networking.istio.io/traffic-distribution: far}, spec: {ports: *ports}}
  - {Service: b/early, spec: {ports: *ports, publishNotReadyAddresses: true}}
  want:
    a/local.a.svc.cluster.local: {loadBalancing: {mode: STRICT, routingPreference: [NODE], healthPolicy: ALLOW_ALL}}
    a/close.a.svc.cluster.local: &zone {loadBalancing: {mode: FAILOVER, routingPreference: [NETWORK, REGION, ZONE]}}
    a/zone.a.svc.cluster.local: *zone
    a/inherits.a.svc.cluster.local: {loadBalancing: {mode: FAILOVER, routingPreference: [NETWORK, REGION, ZONE, SUBZONE, NODE]}}
    a/unknown.a.svc.cluster.local: {loadBalancing: null}
    b/early.b.svc.cluster.local: {loadBalancing: {healthPolicy: ALLOW_ALL}}

- name: a slice adds addresses and pods to its Service
  objects:
  - {Service: a/s, spec: {ports: [{name: one, port: 1, targetPort: 11}, {name: two, port: 2, targetPort: 22}]}}
  - {Pod: a/listed, ip: 10.1.0.1}
  - {Pod: a/replaced, ip: 10.1.0.2}
  - EndpointSlice: a/manual
    labels: {kubernetes.io/service-name: s, endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}
    addressType: IPv4
    ports: [{name: two, port: 222, protocol: TCP}, {name: one, port: 111, protocol: UDP}, {name: three, port: 333, protocol: TCP}]
    endpoints:
    - {addresses: [10.3.0.1, 10.3.0.2], zone: z}
    - {addresses: [10.3.0.3], conditions: {ready: false}}
    - {addresses: [10.1.0.1], targetRef: {kind: Pod, namespace: a, name: listed, uid: listed}}
    - {addresses: [10.1.0.2], targetRef: {kind: Pod, namespace: a, name: replaced, uid: earlier}}
  - {EndpointSlice: a/names, labels: &of {kubernetes.io/service-name: s}, addressType: FQDN, endpoints: [{addresses: [example.com]}]}
  - {EndpointSlice: a/orphan, labels: {kubernetes.io/service-name: gone}, addressType: IPv4, endpoints: [{addresses: [10.3.0.4]}]}
  want:
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.3.0.1:
      {addresses: [10.3.0.1, 10.3.0.2], networkMode: HOST_NETWORK, tunnelProtocol: null, locality: null, status: null,
       services: {a/s.a.svc.cluster.local: {ports: [{servicePort: 2, targetPort: 222}]}}}
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.3.0.3: {status: UNHEALTHY}
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.1.0.1: null
    Kubernetes/discovery.k8s.io/EndpointSlice/a/names/example.com: null
    Kubernetes/discovery.k8s.io/EndpointSlice/a/orphan/10.3.0.4: null
    Kubernetes//Pod/a/listed: {services: {a/s.a.svc.cluster.local: {ports: [{servicePort: 1, targetPort: 11}, {servicePort: 2, targetPort: 22}]}}}
    Kubernetes//Pod/a/replaced: {services: null}

- name: a hand-written endpoint is its address, with the slice's ports, and the identity of the pod that it names
  objects:
  - {Service: a/s, spec: {ports: [{name: one, port: 1, targetPort: 11}]}}
  - {Pod: a/named, ip: 10.1.0.1, annotations: {ambient.istio.io/redirection: enabled}, spec: {serviceAccountName: robot}}
  - EndpointSlice: a/manual
    labels: *of
    addressType: IPv4
    ports: [{name: one, port: 111, protocol: TCP}]
    endpoints:
    - {addresses: [10.1.0.1], nodeName: n1, targetRef: {kind: Pod, namespace: a, name: named}}
    - {addresses: [10.1.0.9], targetRef: {kind: Pod, namespace: a, name: named, uid: named}}
  want:
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.1.0.1:
      {tunnelProtocol: HBONE, serviceAccount: robot, node: n1, services: {a/s.a.svc.cluster.local: {ports: [{servicePort: 1, targetPort: 111}]}}}
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.1.0.9: {tunnelProtocol: null, serviceAccount: null}
    Kubernetes//Pod/a/named: {services: null}
  differs: [Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.1.0.1, Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.1.0.9, Kubernetes//Pod/a/named]

- name: zone hints on a manual slice reach the proxy
  objects:
  - {Service: a/s, spec: {ports: [{port: 1}]}}
  - {EndpointSlice: a/manual, labels: *of, addressType: IPv4, endpoints: [{addresses: [10.3.0.1], hints: {forZones: [{name: z1}]}}]}
  want:
    Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.3.0.1:
      extensions:
      - name: ambientd.io/zone-hints
        config: {"@type": type.googleapis.com/ambientd.workload.ZoneHints, hints: [{service: a/s.a.svc.cluster.local, zones: [z1]}]}
  differs: [Kubernetes/discovery.k8s.io/EndpointSlice/a/manual/10.3.0.1]
