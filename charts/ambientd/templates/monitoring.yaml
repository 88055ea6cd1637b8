{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "ambientd.metadata" (list . "monitoring" .Release.Name) | fromYaml }}
{{- $_ := merge $metadata.metadata.labels $monitoring.labels }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ toYaml $metadata }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ambientd
  podTargetLabels: [app.kubernetes.io/name, app.kubernetes.io/component]
  podMetricsEndpoints:
    - port: http
    - port: ztunnel-stats
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ toYaml $metadata }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $_ := set $metadata.metadata "name" (print .Release.Name "-dashboard") }}
{{- $_ := set $metadata.metadata.labels "grafana_dashboard" "1" }}
---
apiVersion: v1
kind: ConfigMap
{{ toYaml $metadata }}
data:
  ambientd.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
