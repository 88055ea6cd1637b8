{{- if include "ambientd.enabled" (list . "proxy") }}
{{- $proxy := .Values.proxy }}
{{- $name := include "ambientd.proxyName" . }}
{{- $id := list . "proxy" $name }}
{{- $server := printf "ambientd-control.%s.svc:15012" .Release.Namespace }}
{{- if not (include "ambientd.enabled" (list . "control")) }}
{{- $istiod := has .Values.revision (list "" "default") | ternary "istiod" (print "istiod-" .Values.revision) }}
{{- $server = printf "%s.%s.svc:15012" $istiod .Values.istioNamespace }}
{{- if not $proxy.caAddress }}
{{- include "ambientd.requireTrust" (list (lookup "apps/v1" "Deployment" .Values.istioNamespace $istiod) (print .Release.Namespace "/" $name)) }}
{{- end }}
{{- end }}
{{- $fields := dict
  "POD_NAME" "metadata.name"
  "POD_NAMESPACE" "metadata.namespace"
  "NODE_NAME" "spec.nodeName"
  "INSTANCE_IP" "status.podIP"
  "SERVICE_ACCOUNT" "spec.serviceAccountName"
}}
{{- $env := dict
  "XDS_ADDRESS" ($proxy.xdsAddress | default $server)
  "CA_ADDRESS" ($proxy.caAddress | default $server)
  "NETWORK" $proxy.network
  "ISTIO_META_CLUSTER_ID" .Values.clusterID
  "CLUSTER_DOMAIN" .Values.clusterDomain
  "TRUST_DOMAIN" .Values.trustDomain
  "RUST_LOG" .Values.logLevel
  "LOG_FORMAT" (eq .Values.logFormat "json" | ternary "json" "plain")
  "CRL_PATH" "/var/run/secrets/crl/ca-crl.pem"
  "TERMINATION_GRACE_PERIOD_SECONDS" $proxy.terminationGracePeriodSeconds
}}
apiVersion: v1
kind: ServiceAccount
{{ include "ambientd.metadata" $id }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "ambientd.metadata" $id }}
spec:
  selector:
    matchLabels:
      {{- include "ambientd.selector" (list . "proxy") | nindent 6 }}
  updateStrategy:
    {{- include "ambientd.strategy" $proxy.updateStrategy | nindent 4 }}
  template:
    metadata:
      {{- /* istioctl, istio-cni and Istio's dashboards know a node proxy by app=ztunnel. Control knows ours by the other label. */}}
      {{- include "ambientd.podMetadata" (list . "proxy" 15020 (dict "app" "ztunnel" "ambientd.io/app-port-tunnels" "true") dict) | nindent 6 }}
    spec:
      serviceAccountName: {{ quote $name }}
      {{- /* The proxy never calls the API server. Its one token is for the CA. */}}
      automountServiceAccountToken: false
      {{- include "ambientd.scheduling" (list . "proxy" list) | nindent 6 }}
      containers:
        - name: istio-proxy
          command: [/usr/local/bin/ambient-proxy]
          {{- with $proxy.args }}
          args: {{ toJson . }}
          {{- end }}
          {{- include "ambientd.container" (list . "proxy" $fields $env) | nindent 10 }}
          ports:
            - {name: ztunnel-stats, containerPort: 15020, protocol: TCP}
            - {name: health, containerPort: 15021, protocol: TCP}
          {{- include "ambientd.probes" (list "health" "/healthz/ready" "/healthz/live") | nindent 10 }}
          securityContext:
            {{- include "ambientd.securityContext" (list . "proxy" (list "NET_ADMIN" "NET_RAW" "SYS_ADMIN")) | nindent 12 }}
          volumeMounts:
            - {name: root-cert, mountPath: /var/run/secrets/istio, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/tokens, readOnly: true}
            - {name: crl, mountPath: /var/run/secrets/crl, readOnly: true}
            - {name: proxy-sockets, mountPath: /var/run/ztunnel}
            {{- with $proxy.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: root-cert
          configMap: {name: istio-ca-root-cert}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: istio-token, audience: istio-ca, expirationSeconds: 43200}
        - name: crl
          configMap: {name: istio-ca-crl, optional: true}
        - name: proxy-sockets
          hostPath: {path: /var/run/ztunnel, type: DirectoryOrCreate}
        {{- with $proxy.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if eq .Values.platform "openshift" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "ambientd.metadata" $id }}
rules:
  {{- include "ambientd.privilegedSCC" . | nindent 2 }}
---
{{ include "ambientd.roleBinding" $id }}
{{- end }}
{{- end }}
