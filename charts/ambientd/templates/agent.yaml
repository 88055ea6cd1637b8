{{- if include "ambientd.enabled" (list . "agent") }}
{{- $agent := .Values.agent }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "ambientd.metadata" (list . "agent" "ambientd-agent") }}
spec:
  selector:
    matchLabels:
      {{- include "ambientd.selector" (list . "agent") | nindent 6 }}
  {{- /* No minReadySeconds: in a surge the controller keeps one timer for it, and a rollout that misses that stalls. */}}
  updateStrategy:
    {{- $strategy := $agent.updateStrategy }}
    {{- with $strategy.rollingUpdate }}
    {{- $nodes := without (compact (list .maxUnavailable .maxSurge 1)) "0%" | first }}
    {{- $strategy = dict "type" $strategy.type "rollingUpdate" (dict "maxUnavailable" 0 "maxSurge" $nodes) }}
    {{- end }}
    {{- include "ambientd.strategy" $strategy | nindent 4 }}
  template:
    metadata:
      {{- /* istiod's untaint controller and istioctl go by k8s-app. */}}
      {{- include "ambientd.podMetadata" (list . "agent" $agent.port (dict "k8s-app" "istio-cni-node") dict) | nindent 6 }}
    spec:
      serviceAccountName: ambientd-agent
      {{- /* Its own sandbox then never passes through the plugin that waits for it. */}}
      hostNetwork: true
      dnsPolicy: Default
      {{- include "ambientd.scheduling" (list . "agent" list) | nindent 6 }}
      containers:
        - name: agent
          command: [/usr/local/bin/ambientd, agent]
          args:
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            - --standby-socket=/run/standby/agent.sock
            - --taint={{ $agent.taint }}
            {{- range $agent.args }}
            - {{ quote . }}
            {{- end }}
          {{- include "ambientd.agentContainer" . | trim | nindent 10 }}
            - {name: standby, mountPath: /run/standby}
          {{- /* The port is not declared. It would become a hostPort, and keep the next agent off the node. */}}
          {{- $probes := include "ambientd.probes" (list (int $agent.port) "/readyz" "/healthz") | fromYaml }}
          {{- $_ := unset $probes.startupProbe "httpGet" }}
          {{- $_ := set $probes.startupProbe "exec" (dict "command" (list "/usr/local/bin/ambientd" "prepared" "/run/standby/agent.sock")) }}
          {{- toYaml $probes | nindent 10 }}
      {{- include "ambientd.agentVolumes" . | nindent 6 }}
        - name: standby
          emptyDir: {}
{{- if eq ((include "ambientd.cni" . | fromYaml).provider | default "") "multus" }}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
{{ include "ambientd.clusterMetadata" (list . "agent" "ambient-cni") }}
  namespace: default
{{- end }}
{{- end }}
