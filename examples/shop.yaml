# A load balancer that keeps the client's address, by using only the pods of the node that it reaches.
apiVersion: v1
kind: Service
metadata:
  name: shop
  namespace: default
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  healthCheckNodePort: 32443
  clusterIP: 10.96.0.43
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080, nodePort: 30443 }
status:
  loadBalancer:
    ingress:
      - { ip: 198.18.0.43 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: shop-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: shop
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.12], nodeName: node-a, targetRef: { kind: Pod, name: a2 } }
  - { addresses: [10.244.2.12], nodeName: node-b, targetRef: { kind: Pod, name: b2 } }
