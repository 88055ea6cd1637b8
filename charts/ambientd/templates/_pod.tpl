{{/*
What the three parts' pods share. Nothing here renders an empty value, since the
API server would drop it and a GitOps tool would report the difference for ever.
*/}}

{{/* Takes (list $ PART METRICS-PORT LABELS ANNOTATIONS). */}}
{{- define "ambientd.podMetadata" -}}
{{- $part := index (first .).Values (index . 1) }}
{{- $selector := include "ambientd.selector" (slice . 0 2) | fromYaml }}
{{- $outOfMesh := dict "istio.io/dataplane-mode" "none" "sidecar.istio.io/inject" "false" }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (index . 2 | int | toString) -}}
labels:
  {{- merge $selector $outOfMesh (index . 3) $part.podLabels | toYaml | nindent 2 }}
annotations:
  {{- merge (index . 4) $part.podAnnotations $scrape | toYaml | nindent 2 }}
{{- end }}

{{/* The labels of nodes that cannot run a DaemonSet's pod. */}}
{{- define "ambientd.virtualNodes" -}}
eks.amazonaws.com/compute-type: fargate
type: virtual-kubelet
{{- end }}

{{/* Narrows an affinity to the other nodes. Its terms are alternatives, so each is narrowed. */}}
{{- define "ambientd.onRealNodes" -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list . | default (list dict) | deepCopy }}
{{- range $term := $terms }}
{{- range $label, $value := include "ambientd.virtualNodes" . | fromYaml }}
{{- $_ := set $term "matchExpressions" (append ($term.matchExpressions | default list) (dict "key" $label "operator" "NotIn" "values" (list $value))) }}
{{- end }}
{{- end }}
{{- merge (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) . | toYaml }}
{{- end }}

{{/* Takes (list $ PART EXTRA-TOLERATIONS). */}}
{{- define "ambientd.scheduling" -}}
{{- $values := (first .).Values }}
{{- $part := index $values (index . 1) -}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ $part.terminationGracePeriodSeconds | int }}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") $part.nodeSelector | toYaml | nindent 2 }}
{{- with $part.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- $affinity := $part.affinity }}
{{- if ne (index . 1) "control" }}
{{- $affinity = include "ambientd.onRealNodes" ($affinity | default dict) | fromYaml }}
{{- end }}
{{- with $affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with concat ($part.tolerations | default list) (last .) }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "ambientd.image" -}}
{{- with .Values.image -}}
image: {{ .digest | empty | ternary (printf "%s:%s" .repository (.tag | default $.Chart.AppVersion)) (printf "%s@%s" .repository .digest) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* A container's image, resources and environment. Takes (list $ PART FIELD-VARIABLES VARIABLES). */}}
{{- define "ambientd.container" -}}
{{- $root := first . }}
{{- $part := index $root.Values (index . 1) }}
{{- $variables := last . }}
{{- range $name, $value := $part.env }}
  {{- $_ := set $variables $name $value }}
{{- end }}
{{- include "ambientd.image" $root }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with $part.resources }}
resources:
  {{- toYaml . | nindent 2 }}
{{- end }}
env:
  {{- range $name, $path := index . 2 }}
  {{- if not (hasKey $variables $name) }}
  - name: {{ $name }}
    valueFrom:
      fieldRef: {apiVersion: v1, fieldPath: {{ $path }}}
  {{- end }}
  {{- end }}
  {{- range $name, $value := $variables }}
  {{- /* JSON keeps a large number out of exponent form. */}}
  {{- with kindIs "string" $value | ternary $value (toJson $value) }}
  - name: {{ quote $name }}
    value: {{ quote . }}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes (list $ PART CAPABILITIES). A part with none is not root. */}}
{{- define "ambientd.securityContext" -}}
{{- $values := (first .).Values }}
{{- $part := index $values (index . 1) }}
{{- $openshift := eq $values.platform "openshift" }}
{{- $seLinux := $part.seLinuxOptions -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
{{- if last . }}
runAsUser: 0
capabilities:
  drop: [ALL]
  add: {{ toJson (last .) }}
{{- /* container_t may not write the node's directories. A runtime without SELinux ignores this. */}}
{{- $seLinux = $seLinux | default (dict "type" "spc_t") }}
{{- else }}
runAsNonRoot: true
{{- if not $openshift }}{{/* OpenShift assigns the ids. */}}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
capabilities:
  drop: [ALL]
{{- end }}
{{- with $part.seccompProfile }}
seccompProfile:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $seLinux }}
seLinuxOptions:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list PORT READY-PATH LIVE-PATH). */}}
{{- define "ambientd.probes" -}}
startupProbe:
  httpGet: {port: {{ first . }}, path: {{ last . }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
readinessProbe:
  httpGet: {port: {{ first . }}, path: {{ index . 1 }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {port: {{ first . }}, path: {{ last . }}}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* The API server refuses rollingUpdate beside another type. */}}
{{- define "ambientd.strategy" -}}
{{ eq .type "RollingUpdate" | ternary . (pick . "type") | toYaml }}
{{- end }}
