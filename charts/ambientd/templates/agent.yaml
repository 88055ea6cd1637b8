{{- if include "ambientd.enabled" (list . "agent") }}
{{- $agent := .Values.agent }}
{{- $cni := include "ambientd.cni" . | fromYaml }}
{{- $env := dict
  "DAEMONSET_NAME" "ambientd-agent"
  "SYSTEM_NAMESPACE" .Values.istioNamespace
  "REVISION" .Values.revision
  "EXCLUDE_NAMESPACES" (concat ($agent.excludeNamespaces | default list) (list .Release.Namespace .Values.istioNamespace) | uniq | join ",")
  "AMBIENT_ENROLL_BY_DEFAULT" $agent.enrollByDefault
  "AMBIENT_BACKEND" $agent.backend
  "AMBIENT_DNS_CAPTURE" $agent.dnsCapture
  "AMBIENT_IPV6" $agent.ipv6
  "AMBIENT_RESET_EXISTING_CONNECTIONS" $agent.resetExistingConnections
  "AMBIENT_READY_NEEDS_PROXY" $agent.readyNeedsProxy
  "AMBIENT_ON_UNINSTALL" $agent.onUninstall
  "REPAIR_MODE" $agent.repairMode
  "HTTP_LISTEN" (printf ":%d" (int $agent.port))
  "CHAINED_CNI_PLUGIN" (ne $cni.mode "standalone")
  "ISTIO_OWNED_CNI_CONFIG" (eq $cni.mode "owned")
  "CNI_CONF_NAME" ($cni.confName | default "")
}}
{{- if kindIs "slice" $agent.selectors }}
{{- $_ := set $env "AMBIENT_ENABLEMENT_SELECTOR" $agent.selectors }}
{{- end }}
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
          {{- include "ambientd.container" (list . "agent" (dict "NODE_NAME" "spec.nodeName" "POD_NAMESPACE" "metadata.namespace") $env) | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ int $agent.port }}, hostPort: {{ int $agent.port }}, protocol: TCP}
          {{- include "ambientd.probes" (list "http" "/readyz" "/healthz") | nindent 10 }}
          securityContext:
            {{- include "ambientd.securityContext" (list . "agent" (list "NET_ADMIN" "NET_RAW" "SYS_ADMIN" "SYS_PTRACE" "DAC_OVERRIDE")) | nindent 12 }}
            {{- /* The runtime's profile forbids opening another container's /proc/PID/ns. */}}
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: netns, mountPath: /host/var/run/netns, mountPropagation: HostToContainer}
            - {name: cni-bin, mountPath: /host/opt/cni/bin}
            - {name: cni-conf, mountPath: /host/etc/cni/net.d}
            - {name: agent-sockets, mountPath: /var/run/ambientd}
            - {name: proxy-sockets, mountPath: /var/run/ztunnel}
      volumes:
        - name: proc
          hostPath: {path: /proc, type: Directory}
        - name: netns
          hostPath: {path: {{ quote $cni.netnsDir }}, type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: {{ quote $cni.binDir }}, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: {{ quote $cni.confDir }}, type: DirectoryOrCreate}
        - name: agent-sockets
          hostPath: {path: /var/run/ambientd, type: DirectoryOrCreate}
        - name: proxy-sockets
          hostPath: {path: /var/run/ztunnel, type: DirectoryOrCreate}
{{- if eq ($cni.provider | default "") "multus" }}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
{{ include "ambientd.clusterMetadata" (list . "agent" "ambient-cni") }}
  namespace: default
{{- end }}
{{- end }}
