{{- if include "ambientd.enabled" (list . "agent") }}
{{- $agent := .Values.agent }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "ambientd.metadata" (list . "agent" "ambientd-agent") }}
spec:
  selector:
    matchLabels:
      {{- include "ambientd.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    {{- include "ambientd.strategy" $agent.updateStrategy | nindent 4 }}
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
            - --taint={{ $agent.taint }}
            {{- range $agent.args }}
            - {{ quote . }}
            {{- end }}
          {{- include "ambientd.agentContainer" . | trim | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ int $agent.port }}, hostPort: {{ int $agent.port }}, protocol: TCP}
          {{- include "ambientd.probes" (list "http" "/readyz" "/healthz") | nindent 10 }}
      {{- include "ambientd.agentVolumes" . | nindent 6 }}
{{- if eq ((include "ambientd.cni" . | fromYaml).provider | default "") "multus" }}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
{{ include "ambientd.clusterMetadata" (list . "agent" "ambient-cni") }}
  namespace: default
{{- end }}
{{- end }}
