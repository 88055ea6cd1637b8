- name: a policy reaches the mesh, a namespace or the workloads that it selects
  objects:
  - {Pod: a/p, labels: {app: x}, ip: 10.1.0.1}
  - {AuthorizationPolicy: istio-system/mesh, spec: {rules: [{}]}}
  - {AuthorizationPolicy: a/wide, spec: {}}
  - {AuthorizationPolicy: istio-system/selects, spec: {selector: &x {matchLabels: {app: x}}}}
  - {AuthorizationPolicy: a/selects, spec: {selector: *x, action: DENY, rules: [{}]}}
  - {AuthorizationPolicy: b/selects, spec: {selector: *x}}
  - {AuthorizationPolicy: a/waypoint, spec: {targetRefs: [{kind: Service, group: "", name: s}]}}
  - {AuthorizationPolicy: a/audit, spec: {selector: *x, action: AUDIT, rules: [{}]}}
  - {AuthorizationPolicy: a/custom, spec: {selector: *x, action: CUSTOM, provider: {name: p}, rules: [{}]}}
  - {AuthorizationPolicy: a/dry, annotations: &dry {istio.io/dry-run: "true"}, spec: {selector: *x}}
  - {AuthorizationPolicy: a/other-revision, labels: {istio.io/rev: canary}, spec: {selector: *x}}
  - {PeerAuthentication: a/strict, spec: {mtls: {mode: STRICT}}}
  want:
    Kubernetes//Pod/a/p: {authorizationPolicies: [a/selects, istio-system/selects, istio-system/istio_converted_static_strict]}
    istio-system/mesh: {scope: null, action: null, groups: [{}]}
    a/wide: {scope: NAMESPACE, groups: null}
    a/selects: {scope: WORKLOAD_SELECTOR, action: DENY}
    a/waypoint: null
    a/audit: null
    a/custom: null
    a/dry: null
    a/other-revision: null
  problems: {AuthorizationPolicy a/waypoint: does not exist, AuthorizationPolicy a/audit: not enforced, AuthorizationPolicy a/custom: not enforced, AuthorizationPolicy a/dry: --dry-run-policies}

- name: a dry run is sent when dry runs are on
  autoAllowWaypoints: true
  dryRunPolicies: true
  objects: [{AuthorizationPolicy: a/dry, annotations: *dry, spec: {}}]
  want: {a/dry: {dryRun: true}}

- name: a rule has a clause for to, for from and for each when
  objects:
  - AuthorizationPolicy: a/p
    spec:
      rules:
      - from:
        - source: {principals: ["*", "*z", "a*", cluster.local/ns/a/sa/b], notNamespaces: [b], ipBlocks: [10.0.0.0/8], notIpBlocks: ["fd00::1"]}
        - source: {serviceAccounts: [robot, b/robot], notServiceAccounts: [c]}
        - source: {namespaces: [a], notPrincipals: [p]}
        to: [{operation: {ports: ["80"]}}, {operation: {notPorts: ["81"]}}]
        when:
        - {key: source.ip, values: [10.0.0.1]}
        - {key: source.namespace, notValues: [c]}
        - {key: source.principal, values: [p]}
        - {key: destination.ip, values: [10.0.0.0/24], notValues: [10.0.0.2]}
        - {key: destination.port, values: ["82"]}
  want:
    a/p:
      groups:
      - rules:
        - matches: [{destinationPorts: [80]}, {notDestinationPorts: [81]}]
        - matches:
          - {principals: [{presence: {}}, {suffix: z}, {prefix: a}, {exact: cluster.local/ns/a/sa/b}], notNamespaces: [{exact: b}],
             sourceIps: [{address: 10.0.0.0, length: 8}], notSourceIps: [{address: "fd00::1", length: 128}]}
          - {serviceAccounts: [{namespace: a, serviceAccount: robot}, {namespace: b, serviceAccount: robot}], notServiceAccounts: [{namespace: a, serviceAccount: c}]}
          - {namespaces: [{exact: a}], notPrincipals: [{exact: p}]}
        - matches: [{sourceIps: [{address: 10.0.0.1, length: 32}]}]
        - matches: [{notNamespaces: [{exact: c}]}]
        - matches: [{principals: [{exact: p}]}]
        - matches: [{destinationIps: [{address: 10.0.0.0, length: 24}], notDestinationIps: [{address: 10.0.0.2, length: 32}]}]
        - matches: [{destinationPorts: [82]}]

- name: HTTP fields void an ALLOW rule and drop out of a DENY rule
  objects:
  - AuthorizationPolicy: a/allow
    spec:
      rules:
      - to: [{operation: {ports: ["80"]}}, {operation: {paths: [/]}}]
      - from: [{source: {remoteIpBlocks: [10.0.0.0/8]}}]
      - when: [{key: "request.headers[a]", values: [b]}]
      - to: [{operation: {ports: ["81"]}}]
  - {AuthorizationPolicy: a/deny, spec: {action: DENY, rules: [{to: [{operation: {ports: ["81"], methods: [POST]}}]}]}}
  want:
    a/allow: &port81 {groups: [{rules: [{matches: [{destinationPorts: [81]}]}]}]}
    a/deny: *port81
  problems:
    AuthorizationPolicy a/allow: paths, remoteIpBlocks, request.headers[a], so the policy allows less
    AuthorizationPolicy a/deny: methods, so the policy denies more

- name: a DENY on HTTP fields alone still denies
  objects:
  - {AuthorizationPolicy: a/methods, spec: {action: DENY, rules: [{to: [{operation: {methods: [POST]}}, {operation: {ports: ["80"]}}]}]}}
  - {AuthorizationPolicy: a/header, spec: {action: DENY, rules: [{to: [{operation: {ports: ["81"]}}], when: [{key: "request.headers[a]", values: [b]}]}]}}
  want: {a/methods: {groups: [{}]}, a/header: *port81}
  problems: {AuthorizationPolicy a/methods: denies more, AuthorizationPolicy a/header: denies more}
  differs: [a/methods, a/header]

- name: trust domains are checked
  objects:
  - {AuthorizationPolicy: a/alone, spec: {rules: [{from: [{source: {trustDomains: [example.org, "test*"], notTrustDomains: [testing.org]}}]}]}}
  - {AuthorizationPolicy: a/both, spec: {rules: [{from: [{source: {trustDomains: [example.org], principals: ["*/sa/b"]}}, {source: {namespaces: [a]}}]}]}}
  - {AuthorizationPolicy: a/suffix, spec: {rules: [{from: [{source: {trustDomains: ["*.org"], namespaces: [a]}}]}]}}
  want:
    a/alone: {groups: [{rules: [{matches: [{principals: [{prefix: example.org/}, {prefix: test}], notPrincipals: [{prefix: testing.org/}]}]}]}]}
    a/both:
      groups:
      - rules: [{matches: [{namespaces: [{exact: a}]}]}]
      - rules: [{matches: [{principals: [{suffix: /sa/b}]}]}, {matches: [{principals: [{prefix: example.org/}]}]}]
    a/suffix: {groups: null}
  problems: {AuthorizationPolicy a/suffix: trust domain "*.org"}
  differs: [a/alone, a/both, a/suffix]

- name: an empty selector selects the whole namespace
  objects: [{AuthorizationPolicy: a/p, spec: {selector: {}, action: DENY, rules: [{}]}}]
  want: {a/p: {scope: NAMESPACE}}
  differs: [a/p]

- name: a value that does not parse never widens access
  objects:
  - {AuthorizationPolicy: a/allow-some, spec: {rules: [{to: [{operation: {ports: ["81", http]}}]}]}}
  - {AuthorizationPolicy: a/allow-only, spec: {rules: [{from: [{source: {namespaces: [a], ipBlocks: [10.0.0.0/33]}}]}]}}
  - {AuthorizationPolicy: a/allow-not, spec: {rules: [{to: [{operation: {notPorts: ["80", "99999"]}}]}]}}
  - {AuthorizationPolicy: a/deny, spec: {action: DENY, rules: [{to: [{operation: {ports: ["81"]}}], from: [{source: {ipBlocks: [10.0.0.1, 10.0.0]}}]}]}}
  - {AuthorizationPolicy: a/deny-not, spec: {action: DENY, rules: [{to: [{operation: {notPorts: [http]}}]}]}}
  want: {a/allow-some: *port81, a/allow-only: {groups: null}, a/allow-not: {groups: null}, a/deny: *port81, a/deny-not: {groups: [{}]}}
  problems:
    AuthorizationPolicy a/allow-some: invalid port "http"
    AuthorizationPolicy a/allow-only: invalid IP block "10.0.0.0/33"
    AuthorizationPolicy a/allow-not: invalid port "99999"
    AuthorizationPolicy a/deny: denies more
    AuthorizationPolicy a/deny-not: denies more
  differs: [a/allow-only, a/allow-not, a/deny, a/deny-not]

- name: a policy that cannot be read closes what it selects
  invalid: true
  objects:
  - {Pod: a/p, labels: {app: x}, ip: 10.1.0.1}
  - {AuthorizationPolicy: a/rule, spec: {selector: *x, rules: [{form: []}]}}
  - {AuthorizationPolicy: a/action, spec: {selector: *x, action: deny, rules: [{to: [{operation: {ports: ["80"]}}]}]}}
  - {AuthorizationPolicy: b/empty, spec: {rules: [{from: [{}]}]}}
  - {PeerAuthentication: a/mode, spec: {selector: *x, mtls: {mode: strict}, portLevelMtls: {80: {mode: DISABLE}}}}
  want:
    a/rule: {scope: WORKLOAD_SELECTOR, action: null, groups: null}
    a/action: {scope: WORKLOAD_SELECTOR, action: DENY, groups: [{}]}
    b/empty: {groups: null}
    Kubernetes//Pod/a/p: {authorizationPolicies: [a/action, a/rule, istio-system/istio_converted_static_strict]}
  problems:
    AuthorizationPolicy a/rule: cannot read rules (unknown field "form"), so the policy allows nothing
    AuthorizationPolicy a/action: denies everything
    AuthorizationPolicy b/empty: empty source
    PeerAuthentication a/mode: counts as STRICT

- name: the narrowest mode applies, and the oldest object at each level
  objects:
  - {PeerAuthentication: istio-system/mesh, spec: &strict {mtls: {mode: STRICT}}}
  - {PeerAuthentication: istio-system/selective, spec: {selector: *x, mtls: {mode: DISABLE}}}
  - {PeerAuthentication: b/z-older, spec: {mtls: {mode: DISABLE}}}
  - {PeerAuthentication: c/unset, spec: {}}
  - {PeerAuthentication: a/z-older, spec: {selector: *x, mtls: {mode: PERMISSIVE}}}
  - {PeerAuthentication: a/newer, newer: true, spec: {selector: *x, mtls: {mode: STRICT}}}
  - {PeerAuthentication: b/newer, spec: *strict}
  - {Pod: a/inherits, ip: 10.1.0.1}
  - {Pod: a/selected, labels: {app: x}, ip: 10.1.0.2}
  - {Pod: b/p, ip: 10.1.0.3}
  - {Pod: c/p, labels: {app: x}, ip: 10.1.0.4}
  want:
    istio-system/istio_converted_static_strict:
      {scope: WORKLOAD_SELECTOR, action: DENY, groups: [{rules: [&plaintext {matches: [{notPrincipals: [{presence: {}}]}]}]}]}
    Kubernetes//Pod/a/inherits: &closed {authorizationPolicies: [istio-system/istio_converted_static_strict]}
    Kubernetes//Pod/a/selected: &open {authorizationPolicies: null}
    Kubernetes//Pod/b/p: *open
    Kubernetes//Pod/c/p: *closed
  problems: {PeerAuthentication istio-system/selective: no effect in the root namespace, PeerAuthentication b/newer: older PeerAuthentication z-older}

- name: ports can differ from their workload's mode
  objects:
  - {PeerAuthentication: a/p, spec: {selector: *x, mtls: {mode: STRICT}, portLevelMtls: {80: {mode: DISABLE}, 81: {mode: PERMISSIVE}, 82: {mode: STRICT}}}}
  - {PeerAuthentication: b/p, spec: {selector: *x, portLevelMtls: {80: {mode: STRICT}, 81: {mode: STRICT}, 82: {mode: DISABLE}}}}
  - {Pod: a/p, labels: {app: x}, ip: 10.1.0.1}
  want:
    Kubernetes//Pod/a/p: {authorizationPolicies: [a/converted_peer_authentication_p]}
    a/converted_peer_authentication_p: {action: DENY, groups: [{rules: [*plaintext, &not80 {matches: [{notDestinationPorts: [80]}]}, {matches: [{notDestinationPorts: [81]}]}]}]}
    b/converted_peer_authentication_p:
      groups:
      - &strict80 {rules: [{matches: [{notPrincipals: [{presence: {}}], destinationPorts: [80]}]}]}
      - {rules: [{matches: [{notPrincipals: [{presence: {}}], destinationPorts: [81]}]}]}

- name: port modes hold under a strict mesh
  objects:
  - {PeerAuthentication: istio-system/mesh, spec: *strict}
  - {PeerAuthentication: a/p, spec: {selector: *x, portLevelMtls: {80: {mode: DISABLE}}}}
  - {PeerAuthentication: b/p, spec: {selector: *x, mtls: {mode: PERMISSIVE}, portLevelMtls: {80: {mode: STRICT}}}}
  - {PeerAuthentication: c/unset, spec: {}}
  - {PeerAuthentication: c/p, spec: {selector: *x, portLevelMtls: {80: {mode: PERMISSIVE}}}}
  - {Pod: a/p, labels: {app: x}, ip: 10.1.0.1}
  want:
    Kubernetes//Pod/a/p: {authorizationPolicies: [a/converted_peer_authentication_p]}
    b/converted_peer_authentication_p: {groups: [*strict80]}
    c/converted_peer_authentication_p: {groups: [{rules: [*plaintext, *not80]}]}
  differs: [Kubernetes//Pod/a/p, b/converted_peer_authentication_p, c/converted_peer_authentication_p]

- name: no selector matches a pod without labels
  objects: [{Pod: a/p, ip: 10.1.0.1}, {AuthorizationPolicy: a/p, spec: {selector: *x, rules: [{}]}}]
  want: {Kubernetes//Pod/a/p: *open}
  differs: [Kubernetes//Pod/a/p]
