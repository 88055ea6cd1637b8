{{/* "true" if a part is installed, else nothing. Takes (list $ PART). */}}
{{- define "ambientd.enabled" -}}
{{- $values := (first .).Values }}
{{- $presets := dict "full" (list "agent" "proxy" "control") "dataplane" (list "agent" "proxy") "agent" (list "agent") "proxy" (list "proxy") "cleanup" list }}
{{- $switch := (index $values (last .)).enabled }}
{{- if kindIs "bool" $switch | ternary $switch (has (last .) (index $presets $values.preset)) }}true{{ end }}
{{- end }}

{{- define "ambientd.proxyName" -}}
{{ .Values.proxy.name | default (include "ambientd.enabled" (list . "control") | empty | ternary "ztunnel" "ambientd-proxy") }}
{{- end }}

{{/* Fails if istiod is known to give an account no certificates for its node's pods. Takes (list DEPLOYMENT NAMESPACE/ACCOUNT). */}}
{{- define "ambientd.requireTrust" -}}
{{- $account := last . }}
{{- range dig "spec" "template" "spec" "containers" list (first .) }}
{{- range .env }}
{{- if and (eq .name "CA_TRUSTED_NODE_ACCOUNTS") .value (not (has $account (splitList "," .value))) }}
{{- fail (printf "istiod would give the proxy %s no certificates, since its CA_TRUSTED_NODE_ACCOUNTS is %s: install with that namespace as -n and that account as proxy.name, or add %[1]s there" $account .value) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* agent.cni with the platform's settings filled in, as YAML. */}}
{{- define "ambientd.cni" -}}
{{- $platforms := .Files.Get "files/platforms.yaml" | fromYaml }}
{{- merge (deepCopy .Values.agent.cni) (index $platforms .Values.platform) $platforms.default | toYaml }}
{{- end }}

{{/* Takes (list $ PART). */}}
{{- define "ambientd.selector" -}}
app.kubernetes.io/name: ambientd
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's name, labels and namespace. Takes (list $ PART NAME). */}}
{{- define "ambientd.metadata" -}}
{{ include "ambientd.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "ambientd.clusterMetadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ last . | quote }}
  labels:
    {{- include "ambientd.selector" (initial .) | nindent 4 }}
    app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Binds the role NAME to the account NAME. Takes (list $ PART NAME). */}}
{{- define "ambientd.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "ambientd.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ last . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ last . | quote }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- define "ambientd.clusterRoleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "ambientd.clusterMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ last . | quote }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- define "ambientd.privilegedSCC" -}}
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [privileged]
  verbs: [use]
{{- end }}
