# A UDP Service with one pod.
apiVersion: v1
kind: Service
metadata:
  name: dns
  namespace: default
spec:
  clusterIP: 10.96.0.53
  ports:
    - { name: dns, protocol: UDP, port: 53, targetPort: 8080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: dns-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: dns
addressType: IPv4
ports:
  - { name: dns, protocol: UDP, port: 8080 }
endpoints:
  - { addresses: [10.244.2.11], nodeName: node-b }
