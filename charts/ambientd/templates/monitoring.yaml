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
    {{- /* The agent declares no port, so Prometheus finds only its address. */}}
    - relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: agent}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ int .Values.agent.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ int .Values.agent.port }}"}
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
