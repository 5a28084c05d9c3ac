apiVersion: v1
kind: ServiceAccount
metadata:
  name: ikeep-standby
automountServiceAccountToken: false
---
# It limits nothing. Some clusters, such as GKE's, admit a critical pod only where a quota names
# its class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: ikeep-standby
spec:
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ikeep-standby
  labels:
    app: ikeep-standby
spec:
  selector:
    matchLabels:
      app: ikeep-standby
  # The new pod holds the ports before the old one goes.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app: ikeep-standby
    spec:
      serviceAccountName: ikeep-standby
      # It is needed most when the node is short of memory, so it must not be evicted or preempted.
      priorityClassName: system-node-critical
      # Wherever the gateway may run.
      nodeSelector:
        submariner.io/gateway: "true"
      tolerations:
        - operator: Exists
      hostNetwork: true
      # The standby must not be process 1, to which the kernel does not deliver its own SIGKILL.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 5
      containers:
        # Declare no ports: on the host's network they would keep the new pod from starting
        # beside the old one.
        - name: standby
          image: ikeep-gateway
          command: [/usr/local/bin/ikeep, standby]
          env:
            - name: IKEEP_STATE_DIR
              value: /run/ikeep
            - name: IKEEP_METRICS
              value: 127.0.0.1:9876
          securityContext:
            # Only the gateway's own user can share its ports and its state.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # The second is for port 500.
              add: [NET_ADMIN, NET_BIND_SERVICE]
            seccompProfile:
              type: RuntimeDefault
          # This pod's own socket answers once it holds the ports. Over HTTP the old pod might.
          startupProbe:
            exec:
              command: [/usr/local/bin/ikeep, status, --socket, /run/ikeep-standby.ctl]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 30
          # A standby that hangs ends itself. This is for one that cannot, as in a frozen cgroup v1.
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9876
              path: /livez
            timeoutSeconds: 5
          # No limits: it would be killed or throttled just when it has to take over.
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
          volumeMounts:
            - name: run
              mountPath: /run
            - name: state
              mountPath: /run/ikeep
      volumes:
        - name: run
          emptyDir:
            medium: Memory
        # The node's /run is a tmpfs, so the keys outlive pods but never reach a disk.
        - name: state
          hostPath:
            path: /run/ikeep
            type: DirectoryOrCreate
