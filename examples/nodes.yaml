# The two nodes of the demo's lab. shunt reads only the one that --hostname-override names.
apiVersion: v1
kind: Node
metadata:
  name: node-a
spec:
  podCIDR: 10.244.1.0/24
  podCIDRs: [10.244.1.0/24, "fd00:10:244:1::/64"]
status:
  addresses:
    - { type: InternalIP, address: 192.168.1.10 }
    - { type: InternalIP, address: "fd00:192:168:1::10" }
---
apiVersion: v1
kind: Node
metadata:
  name: node-b
spec:
  podCIDR: 10.244.2.0/24
  podCIDRs: [10.244.2.0/24, "fd00:10:244:2::/64"]
status:
  addresses:
    - { type: InternalIP, address: 192.168.2.10 }
    - { type: InternalIP, address: "fd00:192:168:2::10" }
