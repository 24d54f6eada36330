apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - config.yaml
  - daemonset.yaml
images:
  - name: shunt
    # Where you pushed the image that `cargo xtask image` built.
    newName: registry.example/shunt
    newTag: 0.1.0
