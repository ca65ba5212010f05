{{/* Makes the Prometheus Operator scrape the collectors, and Grafana's sidecar load the dashboard. */}}
{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
{{- $metadata := include "tailgauge.metadata" (list . "collector") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $metadata.name }}
  labels: {{ include "tailgauge.textMap" (merge $metadata.labels ($monitor.labels | default dict)) }}
spec:
  # This names the job "tailgauge", as prometheus-rules.yaml expects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "tailgauge.selector" (list . "collector") | nindent 6 }}
  endpoints:
    - port: {{ include "tailgauge.scheme" . }}
      scheme: {{ include "tailgauge.scheme" . }}
      path: /metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      authorization:
        credentials: {name: {{ include "tailgauge.tokens" . }}, key: read}
      {{- if include "tailgauge.tlsSecret" . }}
      tlsConfig:
        # Prometheus connects to each pod's address, and the certificate names only the Service.
        serverName: {{ $metadata.name }}.{{ .Release.Namespace }}.svc
        {{- with include "tailgauge.caSecret" . }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
{{- $dashboard := .Values.grafanaDashboard | default dict }}
{{- if $dashboard.enabled }}
{{- $metadata := include "tailgauge.metadata" (list . "grafana-dashboard") | fromYaml }}
{{- $labels := include "tailgauge.override" (list (dict "grafana_dashboard" "1") $dashboard.labels) | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $metadata.name }}
  namespace: {{ $dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{ include "tailgauge.textMap" (merge $metadata.labels $labels) }}
  annotations: {{ include "tailgauge.textMap" $dashboard.annotations }}
data:
  tailgauge.json: {{ .Files.Get "grafana-dashboard.json" | toJson }}
{{- end }}
