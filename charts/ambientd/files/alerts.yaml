# A Prometheus rule file. The label app_kubernetes_io_component comes from the PodMonitor.
groups:
  - name: ambientd
    rules:
      - alert: AmbientdPartDown
        expr: up{app_kubernetes_io_component=~"agent|proxy|control", app_kubernetes_io_name="ambientd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} does not answer. Run ambientctl doctor."
      - alert: AmbientdPodsNotCaptured
        expr: ambientd_agent_pods{state=~"(?i)pending|waiting|failed|broken"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Pods that belong in the mesh are {{ $labels.state }}. Run ambientctl status -A."
      - alert: AmbientdPlaintextConnections
        expr: ambientd_agent_plaintext_connections > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Connections that predate enrolment are still plaintext. Run ambientctl status -A.
      - alert: AmbientdCertificateMissing
        expr: ambientd_certificate_seconds_left <= 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.identity }} has no valid certificate. Read the log of {{ $labels.pod }}."
      - alert: AmbientdCAExpiring
        expr: ambientd_ca_seconds_left < 30 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The mesh's CA expires within 30 days. Rotate it.
      - alert: AmbientdProxiesLagging
        expr: ambientd_xds_proxies_lagging > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Proxies have not taken the latest configuration. Run ambientctl status.
      - alert: AmbientdObjectsIgnored
        expr: max(ambientd_control_objects_with_problems) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A policy or entry does not have the effect that it asks for. Run ambientctl status -A.
