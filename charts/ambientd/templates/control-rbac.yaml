{{- if include "ambientd.enabled" (list . "control") }}
{{- $id := list . "control" "ambientd-control" }}
apiVersion: v1
kind: ServiceAccount
{{ include "ambientd.metadata" $id }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "ambientd.clusterMetadata" $id }}
rules:
  - {apiGroups: [""], resources: [pods, services, namespaces, nodes], verbs: [get, list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways, gatewayclasses], verbs: [get, list, watch]}
  - {apiGroups: [security.istio.io], resources: [authorizationpolicies, peerauthentications], verbs: [get, list, watch]}
  - {apiGroups: [security.istio.io], resources: [authorizationpolicies/status, peerauthentications/status], verbs: [patch]}
  - {apiGroups: [networking.istio.io], resources: [serviceentries, workloadentries, workloadgroups], verbs: [get, list, watch]}
  - {apiGroups: [networking.istio.io], resources: [serviceentries/status, workloadentries/status], verbs: [patch]}
  # VMs register as WorkloadEntries.
  - {apiGroups: [networking.istio.io], resources: [workloadentries], verbs: [create, update, delete]}
  # The root certificate goes to every namespace. RBAC cannot limit a create by name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [istio-ca-root-cert], verbs: [get, list, watch, update]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- with .Values.control.signer }}
  {{- if .name }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get, list, watch, delete]}
  {{- if .approve }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - {apiGroups: [certificates.k8s.io], resources: [signers], resourceNames: [{{ quote .name }}], verbs: [approve]}
  {{- end }}
  {{- end }}
  {{- end }}
---
{{ include "ambientd.clusterRoleBinding" $id }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "ambientd.metadata" $id }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [istio-ca-secret], verbs: [get, list, watch, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ambientd-control], verbs: [get, update]}
  # During a root rotation each replica reports its progress in a ConfigMap of its own.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, update, delete]}
---
{{ include "ambientd.roleBinding" $id }}
{{- end }}
