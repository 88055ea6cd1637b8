{{- if kindIs "bool" .Values.resourceQuota | ternary .Values.resourceQuota (eq .Values.platform "gke") }}
apiVersion: v1
kind: ResourceQuota
{{ include "ambientd.metadata" (list . "quota" (print .Release.Name "-critical-pods")) }}
spec:
  hard: {pods: 20k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
