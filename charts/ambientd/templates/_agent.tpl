{{/* What the agent shares with the jobs that clean up after it. */}}

{{- define "ambientd.agentContainer" -}}
{{- $agent := .Values.agent }}
{{- $cni := include "ambientd.cni" . | fromYaml }}
{{- $env := dict
  "DAEMONSET_NAME" "ambientd-agent"
  "SYSTEM_NAMESPACE" .Values.istioNamespace
  "REVISION" ($agent.revision | default "")
  "EXCLUDE_NAMESPACES" (concat ($agent.excludeNamespaces | default list) (list .Release.Namespace .Values.istioNamespace) | uniq | join ",")
  "AMBIENT_ENROLL_BY_DEFAULT" $agent.enrollByDefault
  "AMBIENT_FORBID_EXCLUSIONS" ($agent.forbidExclusions | default false)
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
{{ include "ambientd.container" (list . "agent" (dict "NODE_NAME" "spec.nodeName" "POD_NAMESPACE" "metadata.namespace") $env) }}
securityContext:
  {{- include "ambientd.securityContext" (list . "agent" (list "NET_ADMIN" "NET_RAW" "SYS_ADMIN" "SYS_PTRACE" "DAC_OVERRIDE")) | nindent 2 }}
  {{- /* The runtime's profile forbids opening another container's /proc/PID/ns. */}}
  appArmorProfile: {type: Unconfined}
volumeMounts:
  - {name: proc, mountPath: /host/proc, readOnly: true}
  - {name: netns, mountPath: /host/var/run/netns, mountPropagation: HostToContainer}
  - {name: cni-bin, mountPath: /host/opt/cni/bin}
  - {name: cni-conf, mountPath: /host/etc/cni/net.d}
  - {name: agent-sockets, mountPath: /var/run/ambientd}
  - {name: proxy-sockets, mountPath: /var/run/ztunnel}
{{- end }}

{{- define "ambientd.agentVolumes" -}}
{{- $cni := include "ambientd.cni" . | fromYaml -}}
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
{{- end }}
