{{- /*
With "auto", a definition is rendered while the cluster is known to lack it, or to
have this release's. Helm 3 cannot roll back to a definition that the release has
dropped since. One that Istio has replaced is dropped, and the keep policy leaves it be.
*/}}
{{- $auto := and (eq .Values.crds "auto") (include "ambientd.enabled" (list . "control")) (lookup "v1" "Namespace" "" "kube-system") }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $wanted := eq $.Values.crds "always" }}
{{- if $auto }}
{{- $wanted = true }}
{{- with (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (base $path | trimSuffix ".yaml")).metadata }}
{{- $owner := printf "%s/%s" (dig "annotations" "meta.helm.sh/release-namespace" "" .) (dig "annotations" "meta.helm.sh/release-name" "" .) }}
{{- /* istioctl and kubectl leave Helm's annotations in place, and change only the labels. */}}
{{- $replaced := or (eq (dig "labels" "chart" "" .) "istio") (eq (dig "labels" "app.kubernetes.io/part-of" "" .) "istio") }}
{{- $wanted = and (eq $owner (printf "%s/%s" $.Release.Namespace $.Release.Name)) (not $replaced) }}
{{- end }}
{{- end }}
{{- if $wanted }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
