{{- /*
The agents go first, while they still have the permission to take their pods'
annotations away and the proxies still carry those pods' traffic.
*/}}
{{- define "ambientd.uninstallHook" -}}
{{ include "ambientd.metadata" (list . "uninstall" "ambientd-uninstall") }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if and (include "ambientd.enabled" (list . "agent")) (eq .Values.agent.onUninstall "unenroll") }}
apiVersion: v1
kind: ServiceAccount
{{ include "ambientd.uninstallHook" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "ambientd.uninstallHook" . }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [ambientd-agent], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "ambientd.uninstallHook" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ambientd-uninstall}
subjects:
  - {kind: ServiceAccount, name: ambientd-uninstall, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
{{ include "ambientd.uninstallHook" . }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "ambientd.selector" (list . "uninstall") | nindent 8 }}
        sidecar.istio.io/inject: "false"
    spec:
      restartPolicy: Never
      serviceAccountName: ambientd-uninstall
      {{- include "ambientd.scheduling" (list . "control" (list (dict "key" (.Values.agent.taint | default "cni.istio.io/not-ready") "operator" "Exists"))) | nindent 6 }}
      containers:
        - name: uninstall
          command: [/usr/local/bin/ambientd, retire, {{ quote .Release.Namespace }}, ambientd-agent]
          args: [--timeout={{ add .Values.agent.terminationGracePeriodSeconds 30 }}s]
          {{- include "ambientd.image" . | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            {{- include "ambientd.securityContext" (list . "control" list) | nindent 12 }}
{{- end }}
