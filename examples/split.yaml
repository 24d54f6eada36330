# A traffic split: `api` sends 95% of its new connections to the pods of api-stable and 5% to those
# of api-canary. It needs no endpoints of its own. Ports match by name.
apiVersion: v1
kind: Service
metadata:
  name: api
  namespace: default
  annotations:
    shunt/split: api-stable=95,api-canary=5
spec:
  clusterIP: 10.96.0.90
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080 }
---
apiVersion: v1
kind: Service
metadata:
  name: api-stable
  namespace: default
spec:
  clusterIP: 10.96.0.91
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: api-stable
  namespace: default
  labels:
    kubernetes.io/service-name: api-stable
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.11], nodeName: node-a }
---
apiVersion: v1
kind: Service
metadata:
  name: api-canary
  namespace: default
spec:
  clusterIP: 10.96.0.92
  ports:
    - { name: http, protocol: TCP, port: 80, targetPort: 8080 }
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: api-canary
  namespace: default
  labels:
    kubernetes.io/service-name: api-canary
addressType: IPv4
ports:
  - { name: http, protocol: TCP, port: 8080 }
endpoints:
  - { addresses: [10.244.1.12], nodeName: node-a }
