{{- range $part, $ports := dict "proxy" (list 15020 15021) "control" (list 15012 15014) }}
{{- if and $.Values.networkPolicy (include "ambientd.enabled" (list $ $part)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "ambientd.metadata" (list $ $part (print "ambientd-" $part)) }}
spec:
  podSelector:
    matchLabels:
      {{- include "ambientd.selector" (list $ $part) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        {{- range $ports }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
  # The addresses of the API server and of DNS differ from cluster to cluster.
  egress: [{}]
{{- end }}
{{- end }}
