# A Service with a scheduler of its own: its pods take new connections by turns.
apiVersion: v1
kind: Service
metadata:
  name: workers
  namespace: default
  annotations:
    shunt/scheduler: round-robin
spec:
  clusterIP: 10.96.0.70
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: workers
  namespace: default
  labels:
    kubernetes.io/service-name: workers
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.11], nodeName: node-a }
  - { addresses: [10.244.1.12], nodeName: node-a }
