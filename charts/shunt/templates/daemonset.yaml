{{- if ne .Values.takeOver "preflight" }}
{{- $config := include "shunt.config" . | fromYaml -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shunt
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: shunt
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shunt
  updateStrategy: {{- toYaml .Values.updateStrategy | nindent 4 }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" "shunt") .Values.podLabels | toYaml | nindent 8 }}
      {{- if or .Values.podAnnotations (not .Values.liveConfig) }}
      annotations:
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- if not .Values.liveConfig }}{{ include "shunt.configAnnotation" . | nindent 8 }}{{ end }}
      {{- end }}
    spec:
      serviceAccountName: shunt
      priorityClassName: system-node-critical
      {{- include "shunt.podBasics" . | nindent 6 }}
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- if eq .Values.takeOver "all" }}
                  - { key: shunt/proxy, operator: NotIn, values: [kube-proxy] }
                  {{- else }}
                  - { key: shunt/proxy, operator: In, values: [shunt] }
                  {{- end }}
        # The scheduler starts neither proxy on a node until the other's pod has gone.
        # Keep to one term: with two, it notices that only five minutes later.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaces: [{{ quote $.Values.kubeProxy.namespace }}]
              labelSelector:
                matchLabels: { {{ .Values.kubeProxy.podLabel }}: kube-proxy }
      containers:
        - name: shunt
          {{- include "shunt.image" . | nindent 10 }}
          command:
            - /usr/local/bin/shunt
            - --config=/etc/shunt/config.conf
            - --hostname-override=$(NODE_NAME)
          env:
            {{- include "shunt.nodeNameEnv" . | nindent 12 }}
            {{- if .Values.liveConfig }}
            - name: KUBERNETES_SERVICE_HOST
              valueFrom:
                configMapKeyRef: { name: shunt, key: apiServerHost }
            - name: KUBERNETES_SERVICE_PORT
              valueFrom:
                configMapKeyRef: { name: shunt, key: apiServerPort }
            {{- else }}
            {{- include "shunt.apiServerEnv" . | nindent 12 }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if .Values.monitoring.podMonitor.enabled }}
          ports:
            - name: metrics
              containerPort: {{ include "shunt.port" (list $config.metricsBindAddress 10249) }}
          {{- end }}
          securityContext:
            # To write sysctls, load modules and attach eBPF programs.
            privileged: true
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- $host := include "shunt.host" $config.healthzBindAddress }}
          {{- if ne (lower $host) "disabled" }}
          {{- $server := printf "port: %s" (include "shunt.port" (list $config.healthzBindAddress 10256)) }}
          {{- if not (has $host (list "" "0.0.0.0" "::")) }}
          {{- $server = printf "host: %q, %s" $host $server }}
          {{- end }}
          livenessProbe:
            httpGet: { path: /livez, {{ $server }} }
            timeoutSeconds: 5
          # A rollout moves on only when this node's rules are in place.
          readinessProbe:
            httpGet: { path: /healthz, {{ $server }} }
            periodSeconds: 2
            timeoutSeconds: 2
          {{- end }}
          volumeMounts:
            - { name: config, mountPath: /etc/shunt, readOnly: true }
            {{- include "shunt.hostMounts" . | nindent 12 }}
            {{- if .Values.probeFromPods }}
            # For `shunt explain --probe` to find a pod's network.
            - { name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer }
            - { name: cni-results, mountPath: /var/lib/cni/results, readOnly: true }
            {{- end }}
      volumes:
        {{- if .Values.liveConfig }}
        - name: config
          configMap: { name: shunt }
        {{- else }}
        {{- include "shunt.configVolume" . | nindent 8 }}
        {{- end }}
        {{- include "shunt.hostVolumes" . | nindent 8 }}
        {{- if .Values.probeFromPods }}
        - name: netns
          hostPath: { path: /run/netns, type: DirectoryOrCreate }
        - name: cni-results
          hostPath: { path: /var/lib/cni/results, type: DirectoryOrCreate }
        {{- end }}
{{- end }}
