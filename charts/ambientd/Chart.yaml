apiVersion: v2
name: ambientd
description: An ambient service mesh data plane that runs alone or beside Istio
type: application
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.30.0-0"
keywords: [service-mesh, ambient, mtls, istio]
