# A dual-stack NodePort Service with a pod on each node.
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: default
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  ipFamilies: [IPv4, IPv6]
  clusterIP: 10.96.0.80
  clusterIPs: [10.96.0.80, "fd00:10:96::80"]
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080, nodePort: 30080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.11], nodeName: node-a }
  - { addresses: [10.244.2.11], nodeName: node-b }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-ipv6
  namespace: default
  labels:
    kubernetes.io/service-name: web
addressType: IPv6
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: ["fd00:10:244:1::11"], nodeName: node-a }
  - { addresses: ["fd00:10:244:2::11"], nodeName: node-b }
