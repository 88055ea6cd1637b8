{{- if eq .Values.preset "cleanup" }}
{{- $id := list . "cleanup" "ambientd-cleanup" }}
{{- $nodes := .Values.cleanup.nodes }}
{{- if not $nodes }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $wanted := eq (get $labels "kubernetes.io/os") "linux" }}
{{- range $label, $value := include "ambientd.virtualNodes" . | fromYaml }}
{{- $wanted = and $wanted (ne (get $labels $label) $value) }}
{{- end }}
{{- if $wanted }}{{ $nodes = append $nodes .metadata.name }}{{ end }}
{{- end }}
{{- end }}
{{- if not $nodes }}
{{- fail "no node can be seen from here: name them in cleanup.nodes" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
{{ include "ambientd.metadata" $id }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "ambientd.clusterMetadata" $id }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- if eq .Values.platform "openshift" }}
  {{- include "ambientd.privilegedSCC" . | nindent 2 }}
  {{- end }}
---
{{ include "ambientd.clusterRoleBinding" $id }}
{{- range $nodes }}
---
apiVersion: batch/v1
kind: Job
{{ include "ambientd.metadata" (list $ "cleanup" (printf "ambientd-cleanup-%s-%s" (replace "." "-" . | trunc 30) (sha256sum . | trunc 8))) }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "ambientd.selector" (list $ "cleanup") | nindent 8 }}
        sidecar.istio.io/inject: "false"
    spec:
      nodeName: {{ quote . }}
      restartPolicy: Never
      serviceAccountName: ambientd-cleanup
      hostNetwork: true
      dnsPolicy: Default
      {{- include "ambientd.scheduling" (list $ "agent" list) | nindent 6 }}
      containers:
        - name: cleanup
          command: [/usr/local/bin/ambientd, cleanup, --hand-back={{ $.Values.cleanup.handBack }}]
          {{- include "ambientd.agentContainer" $ | trim | nindent 10 }}
      {{- include "ambientd.agentVolumes" $ | nindent 6 }}
{{- end }}
{{- end }}
