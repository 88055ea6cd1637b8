{{- /*
With "auto", a definition is rendered only while the cluster is known to lack it.
The next upgrade therefore drops it from the release, and the keep policy leaves
it in the cluster, so Helm never changes or deletes one that exists.
*/}}
{{- $auto := and (eq .Values.crds "auto") (include "ambientd.enabled" (list . "control")) (lookup "v1" "Namespace" "" "kube-system") }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $name := base $path | trimSuffix ".yaml" }}
{{- if or (eq $.Values.crds "always") (and $auto (not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name))) }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
