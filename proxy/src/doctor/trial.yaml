# Between them, these use every kind of rule.
kind: Service
metadata: {name: trial}
spec:
  type: LoadBalancer
  clusterIP: 192.0.2.1
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
  sessionAffinity: ClientIP
  loadBalancerSourceRanges: [203.0.113.0/24]
  ports:
  - {name: served, port: 80, nodePort: 30080}
  - {name: unserved, port: 53, protocol: UDP}
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.2}]
---
kind: EndpointSlice
metadata: {name: trial, labels: {kubernetes.io/service-name: trial}}
addressType: IPv4
ports: [{name: served, port: 8080}]
endpoints:
- {addresses: [198.51.100.1], nodeName: trial}
- {addresses: [198.51.100.2], nodeName: another}
---
kind: Node
metadata: {name: trial}
status:
  addresses: [{type: InternalIP, address: 203.0.113.1}]
