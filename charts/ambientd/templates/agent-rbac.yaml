{{- if include "ambientd.enabled" (list . "agent") }}
{{- $id := list . "agent" "ambientd-agent" }}
apiVersion: v1
kind: ServiceAccount
{{ include "ambientd.metadata" $id }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "ambientd.clusterMetadata" $id }}
rules:
  - {apiGroups: [""], resources: [pods, namespaces, nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- if .Values.agent.taint }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if eq .Values.agent.repairMode "delete" }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
{{ include "ambientd.clusterRoleBinding" $id }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "ambientd.metadata" $id }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [ambientd-agent], verbs: [get, list, watch]}
  {{- if eq .Values.platform "openshift" }}
  {{- include "ambientd.privilegedSCC" . | nindent 2 }}
  {{- end }}
---
{{ include "ambientd.roleBinding" $id }}
{{- end }}
