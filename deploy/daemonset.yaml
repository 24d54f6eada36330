# Made from charts/shunt by `cargo xtask deploy`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shunt
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shunt
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shunt
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shunt
    spec:
      serviceAccountName: shunt
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: shunt/proxy, operator: NotIn, values: [kube-proxy] }
        # The scheduler starts neither proxy on a node until the other's pod has gone.
        # Keep to one term: with two, it notices that only five minutes later.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaces: ["kube-system"]
              labelSelector:
                matchLabels: { k8s-app: kube-proxy }
      containers:
        - name: shunt
          image: "shunt:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/shunt
            - --config=/etc/shunt/config.conf
            - --hostname-override=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
            - name: KUBERNETES_SERVICE_HOST
              valueFrom:
                configMapKeyRef: { name: shunt, key: apiServerHost }
            - name: KUBERNETES_SERVICE_PORT
              valueFrom:
                configMapKeyRef: { name: shunt, key: apiServerPort }
          securityContext:
            # To write sysctls, load modules and attach eBPF programs.
            privileged: true
          resources:
            requests:
              cpu: 50m
              memory: 32Mi
          livenessProbe:
            httpGet: { path: /livez, port: 10256 }
            timeoutSeconds: 5
          # A rollout moves on only when this node's rules are in place.
          readinessProbe:
            httpGet: { path: /healthz, port: 10256 }
            periodSeconds: 2
            timeoutSeconds: 2
          volumeMounts:
            - { name: config, mountPath: /etc/shunt, readOnly: true }
            - { name: control, mountPath: /run/shunt }
            - { name: xtables-lock, mountPath: /run/xtables.lock }
            - { name: modules, mountPath: /lib/modules, readOnly: true }
            - { name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer }
            # For `shunt explain --probe` to find a pod's network.
            - { name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer }
            - { name: cni-results, mountPath: /var/lib/cni/results, readOnly: true }
      volumes:
        - name: config
          configMap: { name: shunt }
        - name: control
          hostPath: { path: /run/shunt, type: DirectoryOrCreate }
        - name: xtables-lock
          hostPath: { path: /run/xtables.lock, type: FileOrCreate }
        - name: modules
          hostPath: { path: /lib/modules }
        - name: bpffs
          hostPath: { path: /sys/fs/bpf }
        - name: netns
          hostPath: { path: /run/netns, type: DirectoryOrCreate }
        - name: cni-results
          hostPath: { path: /var/lib/cni/results, type: DirectoryOrCreate }
