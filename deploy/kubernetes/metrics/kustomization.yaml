# Opens the metrics on the node's own address, without TLS or authentication.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: ikeep-standby
      spec:
        template:
          spec:
            containers:
              - name: standby
                env:
                  - name: NODE_IP
                    valueFrom:
                      fieldRef:
                        fieldPath: status.hostIP
                  # Where that is an IPv6 address, write "[$(NODE_IP)]:9876".
                  - name: IKEEP_METRICS
                    value: $(NODE_IP):9876
                livenessProbe:
                  httpGet:
                    host: null
