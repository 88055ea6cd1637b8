{{- if include "ambientd.enabled" (list . "control") }}
{{- $control := .Values.control }}
{{- $id := list . "control" "ambientd-control" }}
{{- $nodeAccount := printf "%s/ztunnel" .Values.istioNamespace }}
{{- if include "ambientd.enabled" (list . "proxy") }}
{{- $nodeAccount = printf "%s/%s" .Release.Namespace (include "ambientd.proxyName" .) }}
{{- end }}
{{- $env := dict
  "CLUSTER_ID" .Values.clusterID
  "TRUST_DOMAIN" .Values.trustDomain
  "REVISION" .Values.revision
  "CA_TRUSTED_NODE_ACCOUNTS" (prepend $control.trustedNodeAccounts $nodeAccount | join ",")
}}
{{- if and $control.signer.name (not $control.signer.rootsConfigMap) }}
{{- fail "control.signer.name needs control.signer.rootsConfigMap, a ConfigMap with the signer's roots" }}
{{- end }}
{{- $annotations := dict }}
{{- with $control.meshConfig }}
{{- $_ := set $annotations "checksum/mesh-config" (toYaml . | sha256sum) }}
{{- end }}
{{- /* No node can enrol before control runs, so control must not wait for one that can. */}}
{{- $tolerations := list (dict "key" (.Values.agent.taint | default "cni.istio.io/not-ready") "operator" "Exists") }}
apiVersion: apps/v1
kind: Deployment
{{ include "ambientd.metadata" $id }}
spec:
  replicas: {{ int $control.replicas }}
  selector:
    matchLabels:
      {{- include "ambientd.selector" (list . "control") | nindent 6 }}
  strategy:
    {{- include "ambientd.strategy" $control.updateStrategy | nindent 4 }}
  template:
    metadata:
      {{- include "ambientd.podMetadata" (list . "control" 15014 dict $annotations) | nindent 6 }}
    spec:
      serviceAccountName: ambientd-control
      {{- include "ambientd.scheduling" (list . "control" $tolerations) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ambientd.selector" (list . "control") | nindent 14 }}
      containers:
        - name: control
          command: [/usr/local/bin/ambientd, control]
          args:
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            - --cluster-domain={{ .Values.clusterDomain }}
            - --cert-ttl={{ $control.certTTL }}
            {{- with $control.appPortTunnels }}
            - --app-port-tunnels={{ . }}
            {{- end }}
            {{- with $control.rootNamespace }}
            - --root-namespace={{ . }}
            {{- end }}
            {{- with $control.serverNames }}
            - {{ printf "--server-names=ambientd-control.%[1]s.svc,istiod.%[1]s.svc,localhost,%[2]s" $.Release.Namespace (join "," .) | quote }}
            {{- end }}
            {{- if $control.meshConfig }}
            - --mesh-config=/etc/mesh/mesh.yaml
            {{- end }}
            {{- with $control.signer.name }}
            - {{ print "--signer-name=" . | quote }}
            - --signer-approve={{ $control.signer.approve }}
            {{- end }}
            {{- if $control.signer.rootsConfigMap }}
            - --signer-roots=/etc/signer/root-cert.pem
            {{- end }}
            {{- range $control.args }}
            - {{ quote . }}
            {{- end }}
          {{- include "ambientd.container" (list . "control" (dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace") $env) | nindent 10 }}
          ports:
            - {name: tls-xds, containerPort: 15012, protocol: TCP}
            - {name: http, containerPort: 15014, protocol: TCP}
          {{- include "ambientd.probes" (list "http" "/readyz" "/healthz") | nindent 10 }}
          securityContext:
            {{- include "ambientd.securityContext" (list . "control" list) | nindent 12 }}
          volumeMounts:
            - {name: cacerts, mountPath: /etc/cacerts, readOnly: true}
            {{- if $control.meshConfig }}
            - {name: mesh-config, mountPath: /etc/mesh, readOnly: true}
            {{- end }}
            {{- if $control.signer.rootsConfigMap }}
            - {name: signer-roots, mountPath: /etc/signer, readOnly: true}
            {{- end }}
      volumes:
        - name: cacerts
          secret: {secretName: {{ quote $control.caSecret }}, optional: true}
        {{- if $control.meshConfig }}
        - name: mesh-config
          configMap: {name: ambientd-mesh}
        {{- end }}
        {{- with $control.signer.rootsConfigMap }}
        - name: signer-roots
          configMap: {name: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "ambientd.metadata" $id }}
  {{- with $control.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $control.service.type }}
  selector:
    {{- include "ambientd.selector" (list . "control") | nindent 4 }}
  ports:
    - {name: tls-xds, port: 15012, targetPort: tls-xds, protocol: TCP}
{{- with $control.meshConfig }}
---
apiVersion: v1
kind: ConfigMap
{{ include "ambientd.metadata" (list $ "control" "ambientd-mesh") }}
data:
  mesh.yaml: {{ toYaml . | quote }}
{{- end }}
{{- if $control.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "ambientd.metadata" $id }}
spec:
  maxUnavailable: {{ $control.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "ambientd.selector" (list . "control") | nindent 6 }}
{{- end }}
{{- end }}
