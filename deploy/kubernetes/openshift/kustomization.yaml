apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scc.yaml
patches:
  # The gateway runs as spc_t. A confined container could neither reach its socket nor write
  # to the node's /run.
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: ikeep-standby
      spec:
        template:
          spec:
            securityContext:
              seLinuxOptions:
                type: spc_t
