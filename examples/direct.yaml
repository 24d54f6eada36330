# A load balancer whose backends see the client's address, and whose connections outlive the node
# that receives them. It needs ebpf mode: see docs/direct-forwarding.md.
apiVersion: v1
kind: Service
metadata:
  name: stream
  namespace: default
  # Only for --manifests. Leave it out on a cluster, whose API server chooses one.
  uid: 5d0c7a1e-93b4-4f6a-8e27-c41f0b9d3a68
  annotations:
    shunt/forwarding: direct
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.44
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080, nodePort: 30444 }
status:
  loadBalancer:
    ingress:
      - { ip: 198.18.0.44 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: stream-ipv4
  namespace: default
  labels:
    kubernetes.io/service-name: stream
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.11], nodeName: node-a, targetRef: { kind: Pod, name: a1 } }
