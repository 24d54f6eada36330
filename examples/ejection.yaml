# A Service whose new connections avoid a backend that fails them, though it is still Ready.
apiVersion: v1
kind: Service
metadata:
  name: checkout
  namespace: default
  annotations:
    shunt/eject: "true"
spec:
  clusterIP: 10.96.0.95
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: checkout-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: checkout
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.11], nodeName: node-a }
  - { addresses: [10.244.1.12], nodeName: node-a }
  - { addresses: [10.244.2.12], nodeName: node-b }
