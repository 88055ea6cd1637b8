- name: a WorkloadEntry is a workload like a pod
  objects:
  - WorkloadEntry: a/vm
    labels: {app: x}
    annotations: {ambient.istio.io/redirection: enabled, istio.io/autoRegistrationGroup: group}
    spec: {address: 10.4.0.1, labels: {app: overlaid, version: v2}, weight: 5, locality: r/z, network: west, serviceAccount: robot, ports: {named: 91, plain: 92}}
  - {WorkloadEntry: a/by-name, labels: {service.istio.io/workload-name: w}, spec: {address: vm.example.com}}
  - {WorkloadEntry: a/other-revision, labels: {istio.io/rev: canary}, spec: {address: 10.4.0.2}}
  - Service: a/s
    spec:
      selector: {app: x, version: v2}
      ports: [{name: p1, port: 1, targetPort: named}, {name: plain, port: 2, targetPort: 22}, {name: p3, port: 3, targetPort: absent}, {name: p4, port: 4, targetPort: 44}]
  - {AuthorizationPolicy: a/p, spec: {selector: {matchLabels: {version: v2}}}}
  want:
    Kubernetes/networking.istio.io/WorkloadEntry/a/vm:
      {addresses: [10.4.0.1], status: null, capacity: 5, locality: {region: r, zone: z}, network: west, serviceAccount: robot, tunnelProtocol: HBONE,
       workloadName: group, canonicalName: x, canonicalRevision: v2, authorizationPolicies: [a/p],
       services: {a/s.a.svc.cluster.local: {ports: [{servicePort: 1, targetPort: 91}, {servicePort: 2, targetPort: 92}, {servicePort: 4, targetPort: 44}]}}}
    Kubernetes/networking.istio.io/WorkloadEntry/a/by-name: {addresses: null, hostname: vm.example.com, workloadName: w, capacity: null}
    Kubernetes/networking.istio.io/WorkloadEntry/a/other-revision: null

- name: a ServiceEntry gives a service for each host and a workload for each endpoint
  objects:
  - ServiceEntry: a/static
    labels: {app: x}
    annotations: {ambient.istio.io/redirection: enabled, networking.istio.io/traffic-distribution: PreferClose}
    spec:
      hosts: [one.example.com]
      addresses: [192.0.2.1]
      subjectAltNames: ["spiffe://other/ns/a/sa/b"]
      resolution: STATIC
      ports: [{name: web, number: 80, protocol: HTTP}, {name: tls, number: 443, targetPort: 8443, protocol: TLS}]
      endpoints: [{address: 10.4.0.1, ports: {web: 8080}, labels: {app: ignored}}]
  - {ServiceEntry: a/range, spec: {hosts: [range.example.com], addresses: [198.51.100.0/24, 0.0.0.0/0], resolution: NONE}}
  - {ServiceEntry: a/dns, labels: {app: z}, spec: {hosts: [two.example.com, three.example.com], resolution: DNS, ports: [{name: p, number: 1}]}}
  - {ServiceEntry: a/selecting, spec: {hosts: [four.example.com], resolution: DNS, workloadSelector: {labels: {app: none}}}}
  - {AuthorizationPolicy: a/p, spec: {selector: {matchLabels: {app: x}}}}
  want:
    a/one.example.com:
      {name: static, addresses: [{address: 192.0.2.1}], subjectAltNames: ["spiffe://other/ns/a/sa/b"], canonical: true,
       loadBalancing: {mode: FAILOVER, routingPreference: [NETWORK, REGION, ZONE]},
       ports: [{servicePort: 80, targetPort: 80, appProtocol: HTTP11}, {servicePort: 443, targetPort: 8443, appProtocol: TLS}]}
    Kubernetes/networking.istio.io/ServiceEntry/a/static/10.4.0.1:
      {name: static, tunnelProtocol: HBONE, authorizationPolicies: [a/p], canonicalName: x,
       services: {a/one.example.com: {ports: [{servicePort: 80, targetPort: 8080}, {servicePort: 443, targetPort: 8443}]}}}
    a/range.example.com:
      {addresses: [{address: 198.51.100.0, length: 24}, {address: 0.0.0.0, length: 0}], loadBalancing: {mode: PASSTHROUGH, healthPolicy: ALLOW_ALL}}
    Kubernetes/networking.istio.io/ServiceEntry/a/dns/three.example.com:
      {hostname: three.example.com, services: {a/three.example.com: {ports: [{servicePort: 1, targetPort: 1}]}}}
    Kubernetes/networking.istio.io/ServiceEntry/a/selecting/four.example.com: null

- name: allocated addresses are used only where they are wanted
  objects:
  - ServiceEntry: a/wants
    spec: {hosts: [one.example.com], resolution: DNS}
    status: {addresses: [{host: one.example.com, value: 240.240.0.9}, {host: one.example.com, value: "2001:2::9"}]}
  - ServiceEntry: a/opted-out
    labels: {networking.istio.io/enable-autoallocate-ip: "false"}
    spec: {hosts: [two.example.com], resolution: DNS}
    status: {addresses: [{host: two.example.com, value: 240.240.0.10}]}
  - {ServiceEntry: a/passthrough, spec: {hosts: [three.example.com], resolution: NONE}}
  - {ServiceEntry: a/wildcard, spec: {hosts: ["*.example.org"], resolution: STATIC}}
  - {ServiceEntry: a/dynamic, spec: {hosts: ["*.example.net"], resolution: DYNAMIC_DNS, ports: [{name: p, number: 80, protocol: HTTP}]}}
  want:
    a/one.example.com: {addresses: [{address: 240.240.0.9}, {address: "2001:2::9"}]}
    a/two.example.com: {addresses: null}
    a/three.example.com: {addresses: null}
    a/*.example.org: {addresses: null}

- name: a Service beats an entry, and an older entry a newer one
  objects:
  - {ServiceEntry: b/first, spec: {hosts: [e.example.com, s.a.svc.cluster.local], resolution: DNS}}
  - {ServiceEntry: a/second, newer: true, spec: {hosts: [e.example.com, s.a.svc.cluster.local], resolution: DNS}}
  - {Service: a/s, spec: {ports: [{port: 1}]}}
  want:
    b/e.example.com: {name: first, canonical: true}
    a/e.example.com: {name: second, canonical: null}
    a/s.a.svc.cluster.local: {name: s, canonical: true}
    b/s.a.svc.cluster.local: {name: first, canonical: null}
    Kubernetes/networking.istio.io/ServiceEntry/a/second/s.a.svc.cluster.local: null
  problems: {ServiceEntry a/second: belongs to the Service s}

- name: entries of one namespace share a host, and each endpoint keeps its own entry's ports
  objects:
  - {ServiceEntry: a/first, spec: {hosts: [e.example.com], resolution: STATIC, ports: [{name: one, number: 1}], endpoints: [{address: 10.4.0.1}]}}
  - {ServiceEntry: a/second, newer: true, spec: {hosts: [e.example.com], resolution: STATIC, ports: [{name: two, number: 2, targetPort: 22}], endpoints: [{address: 10.4.0.2}]}}
  want:
    a/e.example.com: {name: first, ports: [{servicePort: 1}, {servicePort: 2}]}
    Kubernetes/networking.istio.io/ServiceEntry/a/first/10.4.0.1: {services: {a/e.example.com: {ports: [{servicePort: 1, targetPort: 1}]}}}
    Kubernetes/networking.istio.io/ServiceEntry/a/second/10.4.0.2: {services: {a/e.example.com: {ports: [{servicePort: 2, targetPort: 22}]}}}
  differs: [a/e.example.com, Kubernetes/networking.istio.io/ServiceEntry/a/second/10.4.0.2]

- name: exportTo hides an entry from ztunnel too, where it names only the entry's namespace or none
  objects:
  - {ServiceEntry: a/own, spec: {hosts: [own.example.com], exportTo: ["."]}}
  - {ServiceEntry: a/nobody, spec: {hosts: [nobody.example.com], exportTo: ["~"]}}
  want:
    a/own.example.com: {visibility: NAMESPACE, canonical: null}
    a/nobody.example.com: null
  problems: {ServiceEntry a/nobody: names no namespace}
  differs: [a/own.example.com, a/nobody.example.com]

- name: one endpoint's network is not the next one's
  objects:
  - {ServiceEntry: a/e, spec: {hosts: [e.example.com], resolution: STATIC, endpoints: [{address: 10.4.0.1, network: west}, {address: 10.4.0.2}]}}
  want:
    Kubernetes/networking.istio.io/ServiceEntry/a/e/10.4.0.2: {network: null}
  differs: [Kubernetes/networking.istio.io/ServiceEntry/a/e/10.4.0.2]

- name: an invalid entry is reported and harms no other
  invalid: true
  objects:
  - {ServiceEntry: a/address, spec: {hosts: [e.example.com], addresses: [192.0.2.300]}}
  - {ServiceEntry: a/good, newer: true, spec: {hosts: [e.example.com]}}
  - {ServiceEntry: a/host, spec: {hosts: ["a/b"]}}
  - {ServiceEntry: a/port, spec: {hosts: [p.example.com], ports: [{name: p, number: 70000}]}}
  - {WorkloadEntry: a/misspelt, spec: {address: 10.4.0.1, serviceAcount: robot}}
  - {WorkloadEntry: a/socket, spec: {address: "unix:///run/s"}}
  want:
    a/e.example.com: {name: good}
    a/p.example.com: null
    Kubernetes/networking.istio.io/WorkloadEntry/a/misspelt: null
    Kubernetes/networking.istio.io/WorkloadEntry/a/socket: null
  problems:
    ServiceEntry a/address: address "192.0.2.300"
    ServiceEntry a/host: not a DNS name
    ServiceEntry a/port: from 1 to 65535
    WorkloadEntry a/misspelt: cannot read serviceAcount
    WorkloadEntry a/socket: not an IP address or a DNS name
