{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: shunt
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict "app.kubernetes.io/name" "shunt") .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shunt
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # Or the pod's own `namespace` would take the place of each Service's.
      honorLabels: true
      relabelings:
        # The alerts and the dashboard name a node by `instance`.
        - { action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: shunt
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict "app.kubernetes.io/name" "shunt") .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shunt-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict "app.kubernetes.io/name" "shunt") .labels | toYaml | nindent 4 }}
data:
  shunt.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
